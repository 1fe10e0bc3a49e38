"""The parts of the Guide page, which explains the activations and tests claims about them."""
