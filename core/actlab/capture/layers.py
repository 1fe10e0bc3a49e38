"""Records the calls that apply weights: linear layers, convolutions, embeddings and their like."""

from torch import Tensor

from actlab.capture import sites
from actlab.capture.operations import Operation, operation_named
from actlab.capture.origin import Origin
from actlab.capture.site_recorder import Place, SiteRecorder


def record_layer(
    recorder: SiteRecorder,
    operation: Operation,
    inputs: list[Tensor],
    output: Tensor,
    place: Place,
) -> bool:
    """If a call applies weights, note what it reads, start a new origin, and return True.

    A `matmul` of two signals, as in attention, uses no weights, so for it the result is False.
    """
    forward_pass = recorder.current
    named_weight = forward_pass.provenance.weight_among(inputs) if operation.is_layer else None
    if named_weight is None:
        return False
    name, weight = named_weight
    axis = _unit_axis(operation, weight, inputs)
    if _is_stack_of_experts(operation, weight):
        recorder.stacked_weights.add(name)

    record_inputs(recorder, inputs, name, axis, place)
    # The first layer's input may rightly come from another network, so it gets no warning.
    is_first_layer = not forward_pass.wires.uses
    if (
        place.in_model
        and not is_first_layer
        and any(map(forward_pass.provenance.is_untracked, inputs))
    ):
        forward_pass.unobserved.append(
            f"The input of {recorder.index.layer_of(name)} comes from code that cannot be "
            "followed, such as a TorchScript function."
        )
    forward_pass.provenance.start(output, name, axis, inputs=inputs)
    forward_pass.wires.note_use(name)
    forward_pass.on_layer(name, output, axis)
    return True


def record_inputs(
    recorder: SiteRecorder, inputs: list[Tensor], weight_name: str, axis: int, place: Place | None
) -> None:
    """Record the tensors that some weights are applied to, with their units along `axis`.

    The activations that made those tensors now count as hidden layers. One that was not recognised
    gets a warning. If the model has had no activation so far, the input is measured as it is.
    A recurrent layer has activations of its own, so its `weight_name` is "" and its `place` None.
    """
    forward_pass = recorder.current
    for tensor in inputs:
        origin = forward_pass.provenance.get(tensor)
        if origin is None or not origin.is_signal:
            continue
        forward_pass.read_by_layer |= origin.sites
        forward_pass.wires.note_read(tensor, weight_name, axis)
        if _has_unrecognised_activation(tensor, origin):
            forward_pass.unobserved.append(
                f"The activation after {recorder.index.layer_of(origin.weight)} is written with "
                f"{origin.inline_operation} and other tensors; put it in a module of its own to "
                "have it measured."
            )
        elif origin.pre_activation and place and not recorder.has_activation:
            _measure_linear(recorder, tensor, place._replace(dedicated=False))


def _unit_axis(operation: Operation, weight: Tensor, inputs: list[Tensor]) -> int:
    """Return the axis along which a layer reads and writes units, counted from the end."""
    if operation.is_convolution:  # the channels come just before the axes of the kernel
        return 1 - weight.ndim
    if operation.weight_may_come_first and weight is inputs[0] and inputs[1].ndim > 1:
        return -2  # in `weight @ x`, each example is a column
    return -1


def _is_stack_of_experts(operation: Operation, weight: Tensor) -> bool:
    if operation.is_convolution or operation.is_bilinear:
        return False
    return weight.shape[:-2].numel() > 1


def _has_unrecognised_activation(tensor: Tensor, origin: Origin) -> bool:
    """Tell whether a piece of an activation was applied, and no site has claimed the result."""
    if not origin.inline_operation or not tensor.is_floating_point():
        return False
    return not operation_named(origin.inline_operation).selects


def _measure_linear(recorder: SiteRecorder, tensor: Tensor, place: Place) -> None:
    """Measure what lies between two layers in a row. It counts if the model has no activation."""
    pre = recorder.pre_activation(sites.identity(), tensor, place)
    if pre is None:
        return
    recorder.current.add_site(pre.site, pre.origin, outside_model=False)
    recorder.current.read_by_layer.add(pre.site)
    if recorder.index.wanted(pre.site):
        recorder.current.measure(pre, tensor, tensor)
