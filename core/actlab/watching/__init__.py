"""Attaches to a training loop that we do not own."""
