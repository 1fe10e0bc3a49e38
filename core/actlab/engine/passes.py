"""Forward passes of a few snapshots over their training data, validation data and picture grid."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine.activations import ActivationTable
from actlab.engine.batches import as_targets
from actlab.engine.forward import bind_forward
from actlab.engine.kernels import BoundCall, run_calls
from actlab.engine.network import Network
from actlab.engine.pictures import grid_of
from actlab.engine.spec import FIXED_EXAMPLES, PopulationSpec

InputSet = Literal["train", "val", "grid"]


class EvaluationPasses:
    """Provides networks that hold given examples, and runs them forward with dropout off.

    All the networks read their weights from `params`, which is (members, size). Allocating buffers,
    binding calls and copying data in are each done once, and reused for as long as they fit.
    Call `select` before anything else.
    """

    def __init__(self, spec: PopulationSpec, params: Tensor) -> None:
        self._spec = spec
        self._params = params
        self._splits: list[Split] = []
        self.activations: ActivationTable = ()
        # These two are keyed by their number of examples, and the second also by their inputs.
        self._training_networks: dict[int, Network] = {}
        self._chunk_networks: dict[tuple[InputSet, int], Network] = {}
        self._contents: dict[Network, tuple[list[Split], slice]] = {}  # the data now in each
        self._forward_calls: dict[tuple[Network, ActivationTable], list[list[BoundCall]]] = {}

    def select(self, splits: Sequence[Split], activations: ActivationTable) -> None:
        """Set the members' data and activations, for the passes that follow."""
        self._splits = list(splits)
        self.activations = activations

    def forward_calls(self, network: Network) -> list[list[BoundCall]]:
        """Return each layer's calls, with the output layer last."""
        key = (network, self.activations)
        if key not in self._forward_calls:
            self._forward_calls[key] = bind_forward(network, self.activations)
        return self._forward_calls[key]

    def run_forward(self, network: Network) -> None:
        run_calls(chain(*self.forward_calls(network)))

    def training_network(self, examples: int) -> Network:
        """Return a network that holds the first training examples, and can go backward."""
        if examples not in self._training_networks:
            self._training_networks[examples] = Network(self._spec, self._params, examples)
        network = self._training_networks[examples]
        if self._fill_inputs(network, "train", slice(examples)):
            y = _stack_members([split.y_train for split in self._splits], slice(examples))
            network.y.copy_(as_targets(y.view(len(y), examples, 1), self._spec))
        return network

    def chunks(
        self, inputs: InputSet, *, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[Network, int]]:
        """Load these inputs into a network, up to FIXED_EXAMPLES at a time, and yield it each time.

        The number that comes with it says how many of its examples are real, since the last chunk
        may not fill it. Batch norm uses the statistics of the last pass over the fixed examples.
        """
        wanted = range(len(_inputs_of(self._splits[0], inputs)))[start:stop]
        chunk_size = min(len(wanted), FIXED_EXAMPLES)
        network = self._chunk_network(inputs, chunk_size)
        for chunk_start in wanted[::chunk_size]:
            self._fill_inputs(network, inputs, slice(chunk_start, chunk_start + chunk_size))
            yield network, min(chunk_size, wanted.stop - chunk_start)

    def first_chunk(self, inputs: InputSet) -> Network:
        network, _ = next(self.chunks(inputs))
        return network

    def update_batch_statistics(self) -> Network | None:
        """Under batch norm, run the fixed examples forward, and return the network that did."""
        network = self._statistics_network()
        if network is not None:
            self.run_forward(network)
        return network

    def _statistics_network(self) -> Network | None:
        if self._spec.norm != "batch":
            return None
        return self.training_network(self._spec.fixed_examples)

    def _chunk_network(self, inputs: InputSet, examples: int) -> Network:
        key = (inputs, examples)
        if key not in self._chunk_networks:
            self._chunk_networks[key] = Network(
                self._spec,
                self._params,
                examples,
                statistics_from=self._statistics_network(),
                transient=inputs != "grid",  # the picture needs every layer's outputs at the end
            )
        return self._chunk_networks[key]

    def _fill_inputs(self, network: Network, inputs: InputSet, examples: slice) -> bool:
        """Copy these examples into the network. Return False if it held them already."""
        contents = (self._splits, examples)
        if self._contents.get(network) == contents:
            return False
        self._contents[network] = contents
        x = _stack_members([_inputs_of(split, inputs) for split in self._splits], examples)
        network.x[:, : x.shape[1]].copy_(x)
        return True


def _inputs_of(split: Split, inputs: InputSet) -> np.ndarray:
    if inputs == "grid":
        return grid_of(split)
    return split.x_train if inputs == "train" else split.x_val


def _stack_members(arrays: Sequence[np.ndarray], examples: slice) -> Tensor:
    """Stack these examples of each member's array. If all share one, the first axis has size 1."""
    if all(array is arrays[0] for array in arrays):
        return torch.from_numpy(arrays[0][None, examples])
    return torch.from_numpy(np.stack([array[examples] for array in arrays]))
