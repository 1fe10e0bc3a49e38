"""The dashboard as a user meets it: `python -m benchmarks.speed.browser [--minutes 15]`."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, Page

from benchmarks.speed.timing import heading, row
from testbed import driver

# Notes the time of every paint of every canvas, and of every key.
RECORD_PAINTS = """
window.paints = [];
const clear = CanvasRenderingContext2D.prototype.clearRect;
CanvasRenderingContext2D.prototype.clearRect = function (...box) {
  const title = this.canvas.closest("[data-testid=stColumn]")?.querySelector(".al-title");
  const verdict = document.querySelector(".al-verdict")?.textContent ?? "";
  const step = Number(verdict.match(/Step ([\\d,]+)/)?.[1].replaceAll(",", ""));
  if (title) window.paints.push({at: performance.now(), chart: title.id.slice(6), step});
  if (window.paints.length > 20000) window.paints.splice(0, 10000);
  return clear.apply(this, box);
};
addEventListener("keydown", () => { window.pressed = performance.now(); }, true);
"""


def page_that_records_paints(browser: Browser) -> Page:
    page = driver.new_page(browser)
    page.add_init_script(RECORD_PAINTS)
    return page


def redraws(page: Page, seconds: float = 5) -> float:
    """Counts the sparsity chart's paints a second. Only those that show a new step count."""
    page.evaluate("paints.length = 0")
    page.wait_for_timeout(1000 * seconds)
    return len({p["step"] for p in page.evaluate("paints") if p["chart"] == "sparsity"}) / seconds


def control_to_chart(page: Page, stops: int) -> float:
    """Times from the key to the first paint of an earlier step, which is the new run's."""
    page.wait_for_function("paints.at(-1)?.step > 30")
    driver.nudge(page, "set_lr", stops)
    first = "paints.find(p => p.at > pressed && p.chart == 'sparsity' && p.step < 30)"
    page.wait_for_function(first, polling=200)
    return page.evaluate(f"{first}.at - pressed") / 1000


def launch(browser: Browser, home: Path) -> float:
    page, began = page_that_records_paints(browser), time.perf_counter()
    with driver.serving(home) as server:
        page.goto(server.url)
        page.wait_for_function("paints.length > 0", polling=50)
        elapsed = time.perf_counter() - began
    page.close()
    return elapsed


def first_cells(page: Page) -> float:
    """Times from asking for another map to its first cells."""
    page.get_by_text("256 of 256 runs").wait_for()
    driver.nudge(page, "set_bias", 1)
    page.wait_for_function(
        r"/^(?!0|256)\d+ of 256 runs/m.test(document.body.innerText)", polling=30
    )
    return page.evaluate("performance.now() - pressed") / 1000


def stress_test(page: Page) -> tuple[float, float]:
    """Times from the menu, once the Lab's run has ended. The helper process has yet to start."""
    page.locator("button:enabled", has_text="Try fixes").first.wait_for()
    page.get_by_role("link", name="Compare").click()
    began, times = time.perf_counter(), []
    for condition in (
        "document.querySelector('button.al-cell')",
        r"/(\d+) of \1 runs/.test(document.body.innerText)",
    ):
        page.wait_for_function(condition, polling=30)
        times.append(time.perf_counter() - began)
    return times[0], times[1]


def main(home: Path, browser: Browser, minutes: float) -> None:
    heading(["In the browser", "Measured"])
    launches = [launch(browser, home) for _ in range(3)]
    row("launch to first chart", f"{statistics.median(launches):.1f} s")
    with driver.serving(home) as server:
        page = page_that_records_paints(browser)
        page.goto(server.url)
        waits = [control_to_chart(page, stops) for stops in (1, -1, 1, -1, 1, -1, 1)]
        row("control to the new run's first chart", f"{statistics.median(waits):.2f} s")
        row("redraws a second, 6×64", f"{redraws(page):.1f}")
        row("memory, server and worker", f"{server.memory() / 1e6:.0f} MB")
        first, whole = stress_test(page)
        row("the stress test: first cells, all of it", f"{first:.2f} s, {whole:.1f} s")
        page.goto(server.url + "?depth=30&width=256")
        page.wait_for_function("paints.length > 0")
        row("redraws a second, 30×256", f"{redraws(page, 10):.1f}")
        page.goto(server.url + "map?dataset=circles&width=32&steps=300")
        waits = [first_cells(page) for _ in range(3)]
        row("first cells of the 16×16 map", f"{statistics.median(waits):.2f} s")
        page.close()
    if minutes:
        long_run(home, browser, minutes)


def long_run(home: Path, browser: Browser, minutes: float) -> None:
    with driver.serving(home) as server:
        page = page_that_records_paints(browser)
        page.goto(server.url + "?steps=50000000")
        for part in range(1, 6):
            page.wait_for_timeout(minutes * 12_000)
            errors = page.locator("[data-testid=stException], .al-problem[role=alert]").count()
            state = (
                f"{server.memory() / 1e6:.0f} MB, {redraws(page):.1f} new frames/s, {errors} errors"
            )
            row(f"one run, after {minutes * part / 5:g} minutes", state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="also follow one long run")
    with tempfile.TemporaryDirectory() as folder, driver.chromium() as chromium:
        main(Path(folder), chromium, parser.parse_args().minutes)
