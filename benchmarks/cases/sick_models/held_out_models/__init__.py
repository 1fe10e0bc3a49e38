"""The models and training steps of the held-out set."""
