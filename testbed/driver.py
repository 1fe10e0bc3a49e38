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
from playwright.sync_api import Browser, Locator, Page, sync_playwright

ROOT = Path(__file__).parents[1]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
PATIENCE_MS = 60_000


@dataclass
class Server:
    process: psutil.Popen
    port: int
    home: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/"

    @property
    def log(self) -> str:
        return (self.home / "server.log").read_text()

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def memory(self) -> int:
        """Resident bytes of the server and all its processes."""
        return sum(process.memory_info().rss for process in self.family())


@contextmanager
def serving(home: Path, task: Path | None = None) -> Iterator[Server]:
    """`streamlit run dashboard/app.py`, or `actlab --task`, on a free port. It keeps its runs under
    `home`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    home.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "streamlit", "run", "dashboard/app.py", "--server.port"]
    if task:
        command = [str(Path(sys.executable).with_name("actlab")), "--task", str(task), "--port"]
    with (home / "server.log").open("w") as log:
        process = psutil.Popen(
            [*command, str(port)],
            cwd=ROOT,
            env=os.environ | {"ACTLAB_HOME": str(home), "STREAMLIT_SERVER_HEADLESS": "true"},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        _await_port(port, process)
        yield Server(process, port, home)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _await_port(port: int, process: psutil.Popen) -> None:
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RuntimeError("the dashboard did not start")


@contextmanager
def chromium() -> Iterator[Browser]:
    """The Chromium or Chrome on PATH, or else the one from `playwright install chromium`."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(found, None), args=QUIET)
        yield browser
        browser.close()


def new_page(browser: Browser, width: int = 1440, height: int = 900, **options: Any) -> Page:
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(PATIENCE_MS)
    return page


def canvas(page: Page, chart: str) -> Locator:
    return page.locator(f"[data-testid=stColumn]:has(#chart-{chart}) canvas")


def control(page: Page, name: str) -> Locator:
    """During a rerun, a control's outgoing copy can still stand beside it."""
    return page.locator(f"[class*=st-key-{name}_]:not([data-stale=true])")


def nudge(page: Page, slider: str, stops: int) -> None:
    """Move a slider by some stops, with the keyboard."""
    handle = control(page, slider).get_by_role("slider")
    for _ in range(abs(stops)):
        handle.press("ArrowRight" if stops > 0 else "ArrowLeft")
