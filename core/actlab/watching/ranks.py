"""Adds up the windows of all ranks under DDP or FSDP: a unit silent on one may fire on another.

The ranks exchange messages through the process group's key-value store. A collective call would
hang the user's training as soon as one rank was not watched, or had stopped being watched.
"""

import itertools
import pickle
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torch import distributed

from actlab.private_torch import default_store
from actlab.probe.window import Window
from actlab.watching.schedule import Plan

WAIT = timedelta(seconds=60)  # for a rank's message, after which that rank is given up for good
NOT_ALL_WATCHED = "Not every rank was watched; a unit may fire on another."

# The n-th `watch` in one process meets the n-th in each of the others.
_watch_numbers = itertools.count()


class RankMessage(NamedTuple):
    """What a rank sends when a window closes. A rank that is leaving sends None instead."""

    window: Window
    plan: Plan


def in_group() -> bool:
    """Whether this process belongs to a process group."""
    return distributed.is_available() and distributed.is_initialized()


class Ranks:
    """One watched rank's link to the others.

    The lowest watched rank leads. For each frame, the others send it their windows, and it answers
    with the sum. The store raises RuntimeError if a wait times out or if the process that holds it
    has ended, and neither may disturb the training.
    """

    def __init__(self) -> None:
        self._rank = distributed.get_rank()
        self._world_size = distributed.get_world_size()
        self._store = distributed.PrefixStore(f"actlab/{next(_watch_numbers)}", default_store())
        self._store.set(f"here/{self._rank}", "")
        self._members = [self._rank]  # the watched ranks, lowest first
        self._gone: set[int] = set()  # ranks that have left, or have failed to answer
        self._round = 0  # counts the exchanges, and is part of each message's key

    @property
    def leads(self) -> bool:
        return self._members[0] == self._rank

    def find_watched_ranks(self) -> None:
        """Find out which ranks are watched.

        Call it after a backward pass. That makes the ranks wait for each other, so every watched
        one has announced itself by then.
        """
        ranks = range(self._world_size)
        self._members = [rank for rank in ranks if self._store.check([f"here/{rank}"])]

    def share(self, window: Window, plan: Plan) -> tuple[Window, Plan]:
        """Return the sum of all ranks' windows, and the leader's plan for the next window."""
        self._round += 1
        message = RankMessage(window, plan)
        return self._lead(message) if self.leads else self._follow(message)

    def leave(self) -> None:
        """Tell the others not to wait for this rank any more."""
        self._round += 1
        self._send(None)

    def _lead(self, message: RankMessage) -> RankMessage:
        followers = self._members[1:]
        for rank in followers:
            if received := self._receive(rank):
                message.window.merge(received.window)
            else:
                self._members.remove(rank)
        if len(self._members) < self._world_size:
            message.window.unobserved[NOT_ALL_WATCHED] = None
        if followers:
            self._send(message)
            # Every follower has written in this round, so it has read the previous one.
            for rank in (self._rank, *followers):
                with suppress(RuntimeError):
                    self._store.delete_key(_key(self._round - 1, rank))
        return message

    def _follow(self, message: RankMessage) -> RankMessage:
        self._send(message)
        if answer := self._receive(self._members[0]):
            return answer
        message.window.unobserved[NOT_ALL_WATCHED] = None
        return message

    def _send(self, message: RankMessage | None) -> None:
        pickled = pickle.dumps(message)
        with suppress(RuntimeError):
            self._store.set(_key(self._round, self._rank), pickled)  # type: ignore[arg-type]

    def _receive(self, rank: int) -> RankMessage | None:
        """Wait for a rank's message of this round. Return None if that rank is gone."""
        if rank in self._gone:
            return None
        key, message = _key(self._round, rank), None
        with suppress(RuntimeError):
            self._store.wait([key], WAIT)
            message = pickle.loads(self._store.get(key))
        if message is None:
            self._gone.add(rank)
        return message


def _key(round_number: int, sender: int) -> str:
    return f"{round_number}/{sender}"
