"""Every kind of finding leads to something to try."""

import pytest
import torch.nn.functional as F

from actlab import Experiment, Finding, Task
from actlab.diagnose import SICK
from actlab.diagnose.sentences import WHAT, WHY
from actlab.fixes.planning import plan
from actlab.fixes.proposals import PROPOSALS, proposals_for

KINDS = sorted(SICK | {what.kind for what in WHAT.values()})
# Everything that a proposal might put right is off.
ODD = Experiment(dataset="xor", normalize=False, output="tanh", loss="mse", lr=1.0, width=4)


def finding(kind, severity):
    return Finding(kind, severity, layers=(), step=0, message="", chart="loss")


def test_every_verdict_and_warning_has_proposals_of_its_own():
    notes = {WHAT[name].kind for name, why in WHY.items() if why.harmless and name in WHAT}
    assert PROPOSALS.keys() == SICK | (set(KINDS) - notes)


@pytest.mark.parametrize("severity", ["problem", "warning", "note"])
def test_every_kind_of_finding_gets_candidates(severity, mlp, listed):
    task = Task(mlp(), listed, F.cross_entropy)
    for kind in [*KINDS, "a kind of a later release"]:
        findings = [finding(kind, severity)]
        assert plan(ODD, findings, "first"), kind
        assert plan(task, findings, "first"), kind


def test_a_warning_is_addressed_before_the_wish_to_learn_more():
    proposed = proposals_for(Experiment(), [finding("lost_plasticity", "warning")])
    assert proposed[0] == {"norm": "layer"}
    assert {"steps": 1500} in proposed
