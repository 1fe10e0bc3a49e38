"""The changes that can be made to a task, each as the lines of PyTorch that make it."""
