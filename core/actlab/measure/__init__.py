"""Tensors in, one frame out. The engine and `watch` both measure with these functions."""
