"""The real dashboard in a real Chromium, for the browser tests, benchmarks and pictures."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import Browser, BrowserContext, Locator, Page, sync_playwright

ROOT = Path(__file__).parents[1]
CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-sync",
]
TIMEOUT_MS = 60_000  # for anything to happen; long, since the computer may be busy


@dataclass
class Server:
    """A running dashboard."""

    process: psutil.Popen
    port: int
    home: Path  # where it keeps its runs and its log

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/"

    @property
    def log(self) -> str:
        return (self.home / "server.log").read_text()

    def family(self) -> list[psutil.Process]:
        """Return the server's process, followed by its worker and any helpers of that."""
        return [self.process, *self.process.children(recursive=True)]

    def memory(self) -> int:
        """Return the resident bytes of the server and all its processes."""
        return sum(process.memory_info().rss for process in self.family())


@contextmanager
def serving(home: Path, task: Path | None = None) -> Iterator[Server]:
    """Start the dashboard on a free port, as a user would, and kill it afterwards."""
    port = _free_port()
    if task is None:
        streamlit = [sys.executable, "-m", "streamlit"]
        command = [*streamlit, "run", "dashboard/app.py", "--server.port", str(port)]
    else:
        actlab = Path(sys.executable).with_name("actlab")
        command = [str(actlab), "--task", str(task), "--port", str(port)]

    home.mkdir(parents=True, exist_ok=True)
    with (home / "server.log").open("w") as log:
        process = psutil.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"ACTLAB_HOME": str(home), "STREAMLIT_SERVER_HEADLESS": "true"},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        _wait_until_listening(port, process)
        yield Server(process, port, home)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_until_listening(port: int, process: psutil.Popen) -> None:
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RuntimeError("the dashboard did not start")


def _executable() -> str | None:
    """Find the Chromium or Chrome on PATH. None means that of `playwright install chromium`."""
    installed = [path for name in CHROMIUM_NAMES if (path := shutil.which(name))]
    return installed[0] if installed else None


@contextmanager
def chromium() -> Iterator[Browser]:
    """Launch a browser that keeps nothing on disk."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_executable(), args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@contextmanager
def window_with_profile(profile: Path) -> Iterator[BrowserContext]:
    """Launch a browser with its cache in a folder, so that its tabs load as on a later visit."""
    with sync_playwright() as playwright:
        window = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=_executable(),
            args=CHROMIUM_FLAGS,
            viewport={"width": 1440, "height": 900},
        )
        window.set_default_timeout(TIMEOUT_MS)
        yield window
        window.close()


def new_page(browser: Browser, width: int = 1440, height: int = 900, **options: Any) -> Page:
    """Open a tab that has nothing in its cache, as on a user's first visit."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(TIMEOUT_MS)
    return page


def canvas(page: Page, chart: str) -> Locator:
    """Locate a chart by the name that `show.panel` was given."""
    return page.locator(f"[data-testid=stColumn]:has(#chart-{chart}) canvas")


def control(page: Page, name: str) -> Locator:
    """Locate a control by the start of its key, but not its outgoing copy during a rerun."""
    return page.locator(f"[class*=st-key-{name}_]:not([data-stale=true])")


def nudge(page: Page, slider: str, stops: int) -> None:
    """Move a slider by some stops, with the keyboard."""
    handle = control(page, slider).get_by_role("slider")
    for _ in range(abs(stops)):
        handle.press("ArrowRight" if stops > 0 else "ArrowLeft")
