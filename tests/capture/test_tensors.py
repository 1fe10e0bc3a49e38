"""Sampling tensors, and changing those in nested containers."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from actlab.capture.tensors import map_nested, sample_rows, strided_view


@pytest.mark.parametrize("period", [2, 3, 4, 7, 16, 48])
@pytest.mark.parametrize("stride", [1.5, 2, 3, 4, 16, 48, 96])
def test_a_sample_meets_every_phase_of_a_cycle(period, stride):
    count = 4800
    phases = torch.arange(int(count * stride)) % period
    shares = sample_rows(phases, count).bincount(minlength=period) / count
    standard_error = (1 / period / count) ** 0.5
    assert shares.tolist() == pytest.approx([1 / period] * period, abs=4 * standard_error)


def test_a_sample_is_repeatable_and_in_order_and_draws_no_global_random_numbers():
    def generator_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()

    rows, before = torch.arange(1000)[:, None].expand(-1, 10), generator_states()
    chosen = sample_rows(rows, 500)[:, 0].tolist()
    assert chosen == sorted(set(chosen)) == sample_rows(rows.float(), 500)[:, 0].tolist()
    assert (len(chosen), len(sample_rows(rows, 5)), len(sample_rows(rows, 5, least=4))) == (
        50,
        1,
        4,
    )
    assert sample_rows(rows, 10_000) is rows
    assert generator_states() == before


def test_a_subsample_of_weights_follows_their_updates():
    weight = torch.zeros(100, 10)
    view = strided_view(weight, 100)
    weight += 1
    assert view.tolist() == torch.ones(10, 10).tolist()


def test_namedtuples_are_rebuilt():
    class Batch(NamedTuple):
        x: torch.Tensor
        extras: dict

    (moved,) = map_nested([Batch(torch.ones(2), {"y": torch.ones(1)})], torch.Tensor, torch.neg)
    assert (type(moved), moved.x.tolist(), moved.extras["y"].tolist()) == (Batch, [-1, -1], [-1])


def test_the_batch_sizes_of_a_packed_sequence_stay_on_the_cpu():
    packed = pack_sequence([torch.ones(2, 3), torch.ones(4, 3)], enforce_sorted=False)
    moved = map_nested(packed, torch.Tensor, lambda tensor: tensor.to("meta"))
    assert isinstance(moved, PackedSequence)
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]
