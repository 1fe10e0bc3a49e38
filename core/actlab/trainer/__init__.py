"""Trains a `Task` on plain autograd, and measures it with `capture`."""
