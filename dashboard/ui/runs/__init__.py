"""The parts of the Runs page, which lists and opens saved and watched runs."""
