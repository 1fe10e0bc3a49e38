"""Activation Lab."""
