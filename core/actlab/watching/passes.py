"""What one forward pass showed, and the gradients that came back to it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from actlab.measure.curve import slope
from actlab.measure.tally import Tally, effective_rank, norm, tally
from actlab.recording import Curve
from actlab.watching import sites
from actlab.watching.flow import Flow, Origin
from actlab.watching.isolation import own_graph
from actlab.watching.losses import Score, recognise
from actlab.watching.sites import Activation, Site
from actlab.watching.tape import Tape
from actlab.watching.tensors import as_rows, thinned

RANK_ROWS = 128  # the cost grows with their cube

Guard = Callable[[Callable], Callable]  # wraps a function, so that its faults are only reported


@dataclass(frozen=True)
class Detail:
    """What to measure besides each unit's counts and sums. A frame needs these of one step only."""

    gradients: bool = False
    rank: bool = False


@dataclass(eq=False)
class Gradient:
    """A sum of squares, and the number of entries in it."""

    squares: float = 0.0
    entries: int = 0

    def __add__(self, other: "Gradient") -> "Gradient":
        return Gradient(self.squares + other.squares, self.entries + other.entries)

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.entries) if self.entries else math.nan

    def scale(self, factor: float) -> None:
        if self.entries:
            self.squares *= factor * factor

    def receive(self, gradient: Tensor | None, slopes: Tensor | None = None) -> None:
        if gradient is not None:
            size = norm(gradient.detach() if slopes is None else gradient.detach() * slopes)
            self.squares += size * size
            self.entries += gradient.numel()


@dataclass(eq=False)
class Sighting:
    """One site, over one pass or several."""

    curve: Curve
    tally: Tally
    gradient: Gradient
    rank: float = math.nan
    examples: int = 0


@dataclass(eq=False)
class Before:
    """An activation's input, taken before it can be overwritten in place."""

    site: Site
    activation: Activation
    origin: Origin
    axis: int
    values: Tensor
    node: object  # its place in autograd's graph


class Pass:
    def __init__(
        self, first: nn.Module, parameters: Mapping[int, str], detail: Detail, guard: Guard
    ) -> None:
        self.first, self.detail = first, detail
        self.flow, self.tape = Flow(parameters), Tape()
        self.examples = 0
        self.scores: list[Score] = []
        self.unobserved: list[str] = []
        self.left_out: set[Site] = set()  # by the user's filter
        self.trained = False  # whether a gradient has come back; to validation none does
        self.ended = False  # whether the whole model has returned
        self.output: Tensor | None = None  # of the latest layer
        self.output_weight = ""
        self.output_peak = math.nan
        self.output_gradient = Gradient()
        self.fed: set[Site] = set()  # sites that another layer reads
        self.final: set[Site] = set()  # sites that reach the output or the loss
        self._sightings: dict[Site, Sighting] = {}
        self._difference: tuple[Tensor, Tensor, Origin | None] | None = None
        self._guard = guard

    @property
    def sightings(self) -> dict[Site, Sighting]:
        """An activation on the output belongs to the output, and is no hidden layer."""
        return {s: seen for s, seen in self._sightings.items() if self.is_hidden(s)}

    def is_hidden(self, site: Site) -> bool:
        return site not in self.flow.gates and (site in self.fed or site not in self.final)

    def sight(self, before: Before, result: Tensor) -> None:
        site, curve, detail = before.site, before.activation.curve, self.detail
        pre, out = as_rows(before.values, before.axis), as_rows(result, before.axis)
        counted = tally(pre, out, curve, histograms=detail.gradients)
        if seen := self._sightings.get(site):
            seen.tally += counted
        else:
            seen = self._sightings[site] = Sighting(curve, counted, Gradient())
            if detail.rank:
                seen.rank = effective_rank(thinned(out, RANK_ROWS * site.units))
        if detail.gradients and result.requires_grad:
            self._await_gradient(before, result, seen.gradient)

    def _await_gradient(self, before: Before, result: Tensor, gradient: Gradient) -> None:
        """A hook on the input would be lost to work in place, and would hear other readers too."""
        node = result.grad_fn
        if before.activation is sites.identity():
            result.register_hook(self._guard(gradient.receive))
        elif node and before.node and _is_only_link(node, before):
            node.register_hook(self._guard(lambda inward, _: gradient.receive(inward[0])))
        else:
            with own_graph():
                _, slopes = slope(before.activation.function, before.values)
            result.register_hook(self._guard(lambda outward: gradient.receive(outward, slopes)))

    def add_score(self, score: Score, prediction: Tensor, loss: Tensor) -> None:
        score.overall |= _squashed(self.flow.get(prediction))
        loss.register_hook(self._guard(score.receive))
        self.scores.append(score)
        self.await_training(loss)
        self.reach_output(prediction)

    def note_difference(self, operands: list[Tensor]) -> None:
        """Predictions less targets, perhaps: the start of a loss that is written out."""
        if len(operands) == 2 and not self._difference:
            y, prediction = sorted(operands, key=lambda tensor: tensor.requires_grad)
            if prediction.requires_grad and not y.requires_grad and y.ndim:
                self._difference = prediction.detach(), y, self.flow.get(prediction)

    def written_score(self, total: Tensor) -> Score:
        """The score of a pass in which no loss function was called."""
        factor = self.tape.factor(total)
        score = Score("custom", float(total.detach()) / factor, scale=factor)
        if self._difference:
            prediction, y, origin = self._difference
            if known := recognise(score, prediction, y):
                known.overall |= _squashed(origin)
                return known
        return score

    def await_training(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            tensor.register_hook(self._mark_trained)

    def _mark_trained(self, gradient: Tensor) -> None:
        self.trained = True

    def forget_gradients(self) -> None:
        """Those that a penalty or an attack took with `autograd.grad` are not the loss's."""
        self.trained = False
        for score in self.scores:
            score.scale = 0.0
        for gradient in (self.output_gradient, *(s.gradient for s in self._sightings.values())):
            gradient.squares, gradient.entries = 0.0, 0

    def reach_output(self, tensor: Tensor) -> None:
        if origin := self.flow.get(tensor):
            self.final |= origin.sites

    def measure_output(self) -> None:
        """Lets go of the latest layer's output, which would keep the whole graph alive."""
        output, self.output = self.output, None
        if output is not None and output.numel():
            self.output_peak = float(output.detach().abs().amax())
            if self.detail.gradients and output.requires_grad:
                output.register_hook(self._guard(self.output_gradient.receive))


def _squashed(origin: Origin | None) -> dict[str, float]:
    """Nothing is said of a prediction that has been through other arithmetic."""
    known = origin and (origin.fresh or origin.squashed)
    return {"output_squashed": origin.squashed} if origin and known else {}


def _is_only_link(node: object, before: Before) -> bool:
    """Whether one node of the graph is the whole activation. PReLU's also leads to its slopes."""
    links = [link for link, _ in node.next_functions]  # type: ignore[attr-defined]
    return links[0] is before.node and (len(links) == 1 or before.activation.name == "prelu")
