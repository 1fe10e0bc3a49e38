"""The changes that can be made to a task, each written as the lines of PyTorch that make it.

`edit` runs such lines, and `lines` helps to write them. The other modules have one function for
each change. It takes the task's settings and its `Survey`, and returns the lines, or refuses.
"""
