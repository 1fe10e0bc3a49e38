"""Frames that a training has ordered, and taking them apart from it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from actlab.engine.evaluator import Evaluator
from actlab.engine.group import Detail
from actlab.engine.kernels import one_thread
from actlab.engine.loop import Member, status_after
from actlab.engine.population import Snapshot
from actlab.recording import Frame, Status
from actlab.settings.experiment import Experiment


class Order(NamedTuple):
    """A frame to be taken."""

    member: Member[Experiment]
    snapshot: Snapshot
    detail: Detail


class Taken(NamedTuple):
    """A frame, and how its member stands after it. One that has ended may have weights."""

    member: Member[Experiment]
    frame: Frame
    status: Status
    weights: dict[str, np.ndarray] | None


def take(evaluator: Evaluator, final: Detail, orders: list[Order]) -> list[Taken]:
    """Touches nothing but the evaluator, so it may run beside the training.
    A frame that shows a divergence is the last after all, and is taken again as `final`."""
    alike = defaultdict(list)
    for order in orders:
        alike[order.detail].append(order.snapshot)
    with one_thread():
        frames: dict[Snapshot, Frame] = {}
        for detail, snapshots in alike.items():
            frames |= evaluator.frames(snapshots, detail)
        status = {own: status_after(frames[own], last=detail.last) for _, own, detail in orders}
        ended = [order for order in orders if status[order.snapshot] != "running"]
        if early := [own for _, own, detail in ended if not detail.last]:
            frames |= evaluator.frames(early, final)
        kept = (
            evaluator.state_dicts([own for _, own, _ in ended]) if ended and final.weights else {}
        )
    return [Taken(member, frames[own], status[own], kept.get(own)) for member, own, _ in orders]
