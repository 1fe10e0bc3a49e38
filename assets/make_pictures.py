"""Records the pictures in the README and the tour: `python -m assets.make_pictures`."""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page

from testbed import driver

FOLDER = Path(__file__).parent / "pictures"
ANIMATION_WIDTH = 1100
STEPS_SHOWN = 36


def look(page: Page) -> Image.Image:
    page.mouse.move(800, 20)  # away from anything that has a tooltip
    page.wait_for_timeout(700)
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def save(page: Page, name: str) -> None:
    look(page).quantize(256, Image.Quantize.FASTOCTREE).save(FOLDER / f"{name}.png", optimize=True)


def dying_relus(page: Page) -> None:
    """Replays a finished run with the scrubber, so that no frame is missed."""
    handle = driver.control(page, "scrubber").get_by_role("slider")
    last = look(page)
    handle.press("Home")
    frames = []
    for _ in range(STEPS_SHOWN):
        frames.append(look(page))
        handle.press("ArrowRight")
    size = ANIMATION_WIDTH, round(ANIMATION_WIDTH * last.height / last.width)
    small = [frame.resize(size, Image.Resampling.LANCZOS) for frame in (*frames, last)]
    palette = small[8].quantize(128, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in small)
    durations = [1200, *[350] * 8, *[110] * (STEPS_SHOWN - 9), 3000]
    first.save(FOLDER / "dying.gif", save_all=True, append_images=rest, duration=durations, loop=0)


def main(page: Page, url: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    page.goto(url + "?lr=0.1")
    page.locator("button:enabled", has_text="Try fixes").first.wait_for()
    dying_relus(page)
    driver.control(page, "scrubber").get_by_role("slider").press("End")
    page.get_by_role("button", name="Try fixes").click()
    page.get_by_text("Best first").wait_for()
    save(page, "fixes")
    page.goto(url + "compare")
    page.get_by_text("108 of 108 runs").wait_for()
    save(page, "stress")
    page.goto(url + "compare?seeds=3")
    page.get_by_text("Runs with the same seed").wait_for()
    save(page, "compare")
    page.goto(url + "map?dataset=circles&depth=4&width=16&steps=300&beside=tanh")
    page.get_by_text("512 of 512 runs").wait_for()
    save(page, "map")
    page.goto(url + "guide")
    page.locator("canvas").first.wait_for()
    page.wait_for_timeout(4000)
    save(page, "guide")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        driver.serving(Path(home)) as server,
        driver.chromium() as browser,
    ):
        main(driver.new_page(browser), server.url)
