"""Which layers of a large model to show, and in what order."""

import re
from dataclasses import replace

import numpy as np

from actlab.recording import Frame, Recording
from actlab.store.record import RunRecord

MANY = 32  # named layers; with more, the charts show only the worst
DRAWN = 10  # as many as have room for their names
BY_LAYER_PICTURES = ("pre_histogram", "out_histogram")


def is_large(run: RunRecord) -> bool:
    return run.recording.setup.watched and len(run.recording.setup.layers) > MANY


def module_of(name: object) -> str:
    """The numbered block that a layer lies in, or else the module that holds it."""
    block = re.match(r"(.*\.\d+)\.", str(name))
    return block[1] if block else str(name).rpartition(".")[0]


def worst_first(run: RunRecord, search: str = "") -> list[int]:
    """The positions of the layers whose name or activation holds every word of the search. Those
    that a finding names come first, and then those with most units lost."""
    recording, words = run.recording, search.casefold().split()
    named = {name for own in run.findings if own.severity != "note" for name in own.layers}
    lost = np.zeros(len(recording.names))
    for frame in recording.frames[-1:] if len(lost) else ():
        stuck, dormant, saturated = (frame.layers[own] for own in ("stuck", "dormant", "saturated"))
        lost = np.nan_to_num(np.fmax(stuck, saturated) + dormant / 10, nan=2)
    layers = enumerate(recording.setup.layers)
    found = [
        i for i, own in layers if all(w in f"{own.name} {own.activation}".casefold() for w in words)
    ]
    return sorted(found, key=lambda index: (recording.names[index] not in named, -lost[index]))


def listed(run: RunRecord, search: str = "") -> list[int]:
    """For a table. A large model's layers are grouped by module, the worst module first."""
    order = worst_first(run, search)
    if not is_large(run):
        return sorted(order)
    modules = [module_of(run.recording.names[index]) for index in order]
    return [
        index
        for _, index in sorted(
            zip(map(modules.index, modules), order, strict=True), key=lambda pair: pair[0]
        )
    ]


def drawn(run: RunRecord, search: str = "") -> tuple[Recording, str]:
    """The recording to chart, and a sentence if that is only some of the layers."""
    recording = run.recording
    if not is_large(run) or not (found := worst_first(run, search)):
        return recording, ""
    kept = sorted(found[:DRAWN])
    units = np.concatenate(
        [np.arange(own.start, own.stop) for own in map(recording.unit_range, kept)]
    )

    def part(frame: Frame) -> Frame:
        return replace(
            frame,
            layers={name: values[kept] for name, values in frame.layers.items()},
            units={name: values[units] for name, values in frame.units.items()},
            pictures={n: frame.pictures[n][kept] for n in BY_LAYER_PICTURES if n in frame.pictures},
        )

    setup = recording.setup.model_copy(
        update={"layers": tuple(recording.setup.layers[i] for i in kept)}
    )
    which = f"the worst {len(kept)} of " * (len(found) > len(kept)) + f"{len(found)} layers"
    sentence = (
        f"The charts show {which}{' that match' * bool(search.strip())}, in the model's order."
    )
    return Recording(setup, list(map(part, recording.frames)), recording.status), sentence
