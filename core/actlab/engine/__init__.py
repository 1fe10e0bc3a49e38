"""Trains many MLPs at once as one batched program, and measures them as they train.

A *population* is a set of networks with the same shapes, stacked on a leading axis. Each network
is a *member*, and a single run is a population of one. A *frame* is everything that is measured of
one member at one step.

Start with `training.Training`, which joins the two halves:

- To train, `population` steps the members. It runs the calls that `forward`, `backward` and
  `optimizers` have bound to the buffers of a `network`.
- To measure, `evaluator` turns snapshots of the weights into frames, a `group` at a time. The
  `backlog` lets that happen on a second thread.
"""
