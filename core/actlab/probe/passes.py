"""A forward pass inside a training loop: it has a loss, and may be trained on."""

from torch import Tensor, nn

from actlab import private_torch
from actlab.capture import ModuleIndex
from actlab.capture.passes import Call, Detail, ForwardPass, Guard
from actlab.capture.provenance import Origin
from actlab.capture.tensors import tensors_in
from actlab.measure.baselines import LossSpec
from actlab.probe import losses
from actlab.probe.losses import LossRecord
from actlab.probe.replay import CallGraph

ARITHMETIC = frozenset({"sub", "rsub", "mul", "rmul"})


class TrainingPass(ForwardPass):
    """Follows a batch beyond the model, to its loss. Its calls go into the step's `graph`."""

    def __init__(
        self,
        first: nn.Module,
        index: ModuleIndex,
        detail: Detail,
        guard: Guard,
        graph: CallGraph,
    ) -> None:
        super().__init__(first, index, detail, guard)
        self.graph = graph
        self.losses: list[LossRecord] = []
        self.trained = False  # whether a gradient has come back; to validation none does
        self.dropout, self.batch_statistics = 0.0, False
        self.weights: dict[str, tuple[int, bool]] = {}  # each one's order, and if it could learn
        self.unregistered: dict[int, Tensor] = {}  # parameters in use that the model does not list
        self.misuses: set[str] = set()  # of calls that a gradient came back through
        self._name_of = index.name_of
        self._versions: list[int] = []  # of the model's arguments
        self._hooked = False
        self._logits: Tensor | None = None
        self._difference: tuple[Tensor, Origin | None] | None = None

    def on_enter(self, args: tuple) -> None:
        super().on_enter(args)
        self._versions = _versions(args)

    def on_return(self, call: Call) -> None:
        super().on_return(call)
        self.graph.add(call, usable=_versions(call.args) == self._versions)
        for output in tensors_in(call.result):
            self._await_training(output)

    def on_layer(self, weight: str, output: Tensor, axis: int) -> None:
        super().on_layer(weight, output, axis)
        origin = self.provenance.get(output) or Origin()
        self.weights[weight], self._logits = (origin.order, output.requires_grad), output.detach()

    def on_function(self, call: Call, *, inside_model: bool) -> None:
        name, _, args, kwargs, result = call
        if name in losses.LOSSES and result.requires_grad:
            self._add_loss(call)
        elif name.startswith("dropout") and kwargs.get("training", True):
            self.dropout = max(self.dropout, kwargs.get("p", 0.0))
        elif name == "batch_norm":
            self.batch_statistics |= bool(kwargs.get("training"))
        elif name == "kl_div" and self.detail.gradients and args and args[0].max() > 0:
            self._suspect("kl_not_log", result)
        elif name in ARITHMETIC and not inside_model:
            self._note_arithmetic(name, tensors_in(args), result)
        if not inside_model:
            self.graph.add(call)
        elif self.detail.gradients:
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tensor, nn.Parameter) and not self._name_of(tensor):
                    self.unregistered[id(tensor)] = tensor

    def on_backward(self) -> None:
        super().on_backward()
        self.trained = False
        for loss in self.losses:
            loss.scale = 0.0

    def written_loss(self, total: Tensor, graph: CallGraph, *, alone: bool) -> LossRecord:
        """The loss of a pass that no loss function scored. `graph` leads to `total`, and `alone`
        says that no other pass does."""
        factor = self.graph.factor(total)
        written = LossRecord(LossSpec("custom"), float(total.detach()) / factor, scale=factor)
        written.made_by = (self.provenance.get(total) or Origin()).made_by
        difference, origin = self._difference or (None, None)
        predictions = [own for own in (difference, self._logits) if own is not None]
        if known := losses.recognise(written, predictions, graph.inputs[:8]):
            known.overall |= {} if known.spec.classes else _squashed(origin)
            known.made_by = written.made_by
        elif self._logits is not None and self.detail.layers and alone:
            written.overall |= losses.agreement(self._logits, graph.targets[:8])
        return known or written

    def _add_loss(self, call: Call) -> None:
        record, prediction, target = losses.read(*call[1:], measure=self.detail.layers)
        origin = self.provenance.get(prediction)
        record.overall |= _squashed(origin)
        if origin:
            record.made_by, record.ancestors = origin.made_by, origin.ancestors
        if target.requires_grad or self.provenance.get(target):
            record.made_by |= {"model"}
        call.result.register_hook(self.guard(record.receive))
        self.losses.append(record)
        if not self._hooked:  # otherwise a loss on a detached output would count as training
            self._await_training(call.result)
        self.reach_output(prediction)

    def _note_arithmetic(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        """Predictions and targets, perhaps: the start of a loss that is written out."""
        if len(operands) != 2:
            return
        y, prediction = sorted(operands, key=lambda tensor: tensor.requires_grad)
        if not prediction.requires_grad or y.requires_grad or not y.ndim:
            return
        if "sub" in name and not self._difference:
            self._difference = prediction.detach(), self.provenance.get(prediction)
        if len(y) > 1 and {y.shape, prediction.shape} == {(len(y),), (len(y), 1)}:
            self._suspect("broadcast", result)

    def _suspect(self, misuse: str, result: Tensor) -> None:
        if result.requires_grad:
            result.register_hook(lambda gradient: self.misuses.add(misuse))

    def _await_training(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            self._hooked = True
            tensor.register_hook(self._mark_trained)

    def _mark_trained(self, gradient: Tensor) -> None:
        self.trained = True


def _versions(args: tuple) -> list[int]:
    return [private_torch.version(tensor) for tensor in tensors_in(args)]


def _squashed(origin: Origin | None) -> dict[str, float]:
    """Nothing is said of a prediction that has been through other arithmetic."""
    known = origin and (origin.pre_activation or origin.squashed)
    return {"output_squashed": origin.squashed} if origin and known else {}
