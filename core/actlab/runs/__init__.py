"""A recording with its findings, its folder on disk, and its exports."""
