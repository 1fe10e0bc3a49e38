"""Trains populations of networks as one batched program, and yields their frames."""
