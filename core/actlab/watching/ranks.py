"""Under DDP, adds up the ranks' windows: a unit that is silent on one may fire on another.

They meet in the process group's store. A collective would hang the user's training as soon as one
rank was not watched, or had stopped being watched.
"""

import itertools
import pickle
from contextlib import suppress
from datetime import timedelta

from torch import distributed

from actlab.private_torch import default_store
from actlab.probe.window import Window
from actlab.watching.schedule import Plan

WAIT = timedelta(seconds=60)

_watches = itertools.count()


def in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Ranks:
    """One watched rank's link to the others."""

    def __init__(self) -> None:
        self._rank, self._size = distributed.get_rank(), distributed.get_world_size()
        self._store = distributed.PrefixStore(f"actlab/{next(_watches)}", default_store())
        self._store.set(f"here/{self._rank}", "")
        self._members = [self._rank]
        self._gone: set[int] = set()
        self._round = 0

    @property
    def leads(self) -> bool:
        return self._members[0] == self._rank

    def gather(self) -> None:
        """Call after a backward pass, which every rank has then reached."""
        self._members = [r for r in range(self._size) if self._store.check([f"here/{r}"])]

    def share(self, window: Window, plan: Plan) -> tuple[Window, Plan]:
        """Every rank gets the sum of the windows, and the leader's plan for the next."""
        self._round += 1
        leader, *others = self._members
        if not self.leads:
            self._send(self._rank, (window, plan))
            if shared := self._receive(leader):
                return shared
        else:
            for rank in others:
                if shared := self._receive(rank):
                    window.merge(shared[0])
                else:
                    self._members.remove(rank)
        if len(self._members) < self._size or not self.leads:
            window.unobserved["Not every rank was watched; a unit may fire on another."] = None
        if self.leads and others:
            self._send(leader, (window, plan))
            for rank in (leader, *others):
                with suppress(RuntimeError):
                    self._store.delete_key(f"{self._round - 1}/{rank}")
        return window, plan

    def leave(self) -> None:
        """Tell the others not to wait."""
        self._round += 1
        self._send(self._rank, None)

    def _send(self, rank: int, message: tuple[Window, Plan] | None) -> None:
        with suppress(RuntimeError):  # the process that held the store has ended
            self._store.set(f"{self._round}/{rank}", pickle.dumps(message))  # type: ignore[arg-type]

    def _receive(self, rank: int) -> tuple[Window, Plan] | None:
        message = None
        if rank not in self._gone:
            with suppress(RuntimeError):
                self._store.wait([f"{self._round}/{rank}"], WAIT)
                message = pickle.loads(self._store.get(f"{self._round}/{rank}"))
        if message is None:
            self._gone.add(rank)
        return message
