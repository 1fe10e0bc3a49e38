"""Requests for frames, which can be served later and on another thread than the training's."""

from collections import defaultdict
from typing import NamedTuple

from actlab.engine.evaluator import SnapshotEvaluator, StateDict
from actlab.engine.group import FrameDetail
from actlab.engine.kernels import one_thread
from actlab.engine.loop import Member, status_after
from actlab.engine.population import Snapshot
from actlab.recording import Frame, Status
from actlab.settings.experiment import Experiment


class FrameRequest(NamedTuple):
    """A frame that is to be measured for a member."""

    member: Member[Experiment]
    snapshot: Snapshot
    detail: FrameDetail


class FrameResult(NamedTuple):
    """A measured frame, and the member's status after it."""

    member: Member[Experiment]
    frame: Frame
    status: Status
    weights: StateDict | None  # only if this frame ends the member, and weights are wanted


def serve_requests(
    evaluator: SnapshotEvaluator, last_detail: FrameDetail, requests: list[FrameRequest]
) -> list[FrameResult]:
    """Measure the requested frames, and return them in the same order.

    This changes nothing but the evaluator, so it may run while training goes on. A frame that shows
    a divergence turns out to be its member's last, so it is measured again with `last_detail`.
    """
    snapshots_by_detail = defaultdict(list)
    for request in requests:
        snapshots_by_detail[request.detail].append(request.snapshot)

    frames: dict[Snapshot, Frame] = {}
    weights: dict[Snapshot, StateDict] = {}
    with one_thread():
        for detail, snapshots in snapshots_by_detail.items():
            frames |= evaluator.frames(snapshots, detail)
        statuses = {
            request.snapshot: status_after(frames[request.snapshot], last=request.detail.last)
            for request in requests
        }
        ended = [request for request in requests if statuses[request.snapshot] != "running"]
        ended_early = [request.snapshot for request in ended if not request.detail.last]
        if ended_early:
            frames |= evaluator.frames(ended_early, last_detail)
        if ended and last_detail.weights:
            weights = evaluator.state_dicts([request.snapshot for request in ended])

    return [
        FrameResult(
            member=request.member,
            frame=frames[request.snapshot],
            status=statuses[request.snapshot],
            weights=weights.get(request.snapshot),
        )
        for request in requests
    ]
