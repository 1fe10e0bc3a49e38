"""Records the pictures in the README and the tour: `python -m assets.make_pictures`."""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page

from testbed import driver

FOLDER = Path(__file__).parent / "pictures"
SETTLE_MS = 700  # before a screenshot, for the charts to be painted

# The animation shows the first frames of a run, and then its last.
ANIMATION_PIXELS = 1100  # wide
ANIMATION_FRAMES = 36  # from the start of the run
SLOW_FRAMES = 8  # after the first, in which the units die
FIRST_FRAME_MS = 1200
SLOW_FRAME_MS = 350
QUICK_FRAME_MS = 110
LAST_FRAME_MS = 3000


def screenshot(page: Page) -> Image.Image:
    page.mouse.move(800, 20)  # away from anything that has a tooltip
    page.wait_for_timeout(SETTLE_MS)
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def save_screenshot(page: Page, name: str) -> None:
    picture = screenshot(page).quantize(256, Image.Quantize.FASTOCTREE)
    picture.save(FOLDER / f"{name}.png", optimize=True)


def replay(page: Page) -> list[Image.Image]:
    """Step through the finished run in the Lab with its slider, so that no frame is missed."""
    slider = driver.control(page, "scrubber").get_by_role("slider")
    last_frame = screenshot(page)
    slider.press("Home")
    frames = []
    for _ in range(ANIMATION_FRAMES):
        frames.append(screenshot(page))
        slider.press("ArrowRight")
    slider.press("End")
    return [*frames, last_frame]


def save_animation(frames: list[Image.Image], name: str) -> None:
    height = round(ANIMATION_PIXELS * frames[-1].height / frames[-1].width)
    resized = [
        frame.resize((ANIMATION_PIXELS, height), Image.Resampling.LANCZOS) for frame in frames
    ]
    palette = resized[SLOW_FRAMES].quantize(128, Image.Quantize.FASTOCTREE)  # one for all frames
    first, *rest = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in resized]

    quick_frames = ANIMATION_FRAMES - SLOW_FRAMES - 1
    durations = [FIRST_FRAME_MS]
    durations += [SLOW_FRAME_MS] * SLOW_FRAMES
    durations += [QUICK_FRAME_MS] * quick_frames
    durations += [LAST_FRAME_MS]
    first.save(
        FOLDER / f"{name}.gif", save_all=True, append_images=rest, duration=durations, loop=0
    )


def record_all(page: Page, url: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    page.goto(url + "?lr=0.1")
    page.locator("button:enabled", has_text="Try fixes").first.wait_for()
    save_animation(replay(page), "dying")

    page.get_by_role("button", name="Try fixes").click()
    page.get_by_text("Best first").wait_for()
    save_screenshot(page, "fixes")

    page.goto(url + "compare")
    page.get_by_text("108 of 108 runs").wait_for()
    save_screenshot(page, "stress")

    page.goto(url + "compare?seeds=3")
    page.get_by_text("Runs with the same seed").wait_for()
    save_screenshot(page, "compare")

    page.goto(url + "map?dataset=circles&depth=4&width=16&steps=300&beside=tanh")
    page.get_by_text("512 of 512 runs").wait_for()
    save_screenshot(page, "map")

    page.goto(url + "guide")
    page.locator("canvas").first.wait_for()
    page.wait_for_timeout(4000)  # for the worker to measure the activations
    save_screenshot(page, "guide")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        driver.serving(Path(home)) as server,
        driver.chromium() as browser,
    ):
        record_all(driver.new_page(browser), server.url)
