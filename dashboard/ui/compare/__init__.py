"""The two views of the Compare page: the stress test, and runs side by side."""
