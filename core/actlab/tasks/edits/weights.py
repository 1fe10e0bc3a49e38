"""Changes to the starting weights, and to which of them are trained."""

import re

from torch import Tensor, nn

from actlab.settings.initialisers import INITIALISERS
from actlab.settings.task import TaskSettings
from actlab.tasks.edits.edit import Edit, for_each, joined, refuse
from actlab.tasks.source import Parts
from actlab.tasks.survey import Survey

BIAS = re.compile(r"(.*\.)?(\w*bias\w*|b_?\w?\d*|b_\w+)")  # a parameter's name
REPARAMETRISED = r"(parametrizations\.)?weight(\.original\d?|_[gv]|_orig)$"
TABLES = (nn.Embedding, nn.EmbeddingBag)


def owner(found: Survey, name: str) -> nn.Module:
    return found.model.get_submodule(name.rpartition(".")[0])


def matrices(found: Survey, *, frozen: bool = False) -> list[str]:
    """The weights of linear layers, convolutions and attention, by name."""
    return [
        name
        for name, weight in found.model.named_parameters()
        if weight.ndim > 1 and (frozen or weight.requires_grad)
        if name in found.applied or name.endswith("proj_weight")
        if not isinstance(owner(found, name), TABLES)
    ]


def recurrent(found: Survey, *, frozen: bool = False) -> list[str]:
    return [
        name
        for name, weight in found.model.named_parameters()
        if weight.ndim > 1 and (frozen or weight.requires_grad)
        if isinstance(owner(found, name), nn.RNNBase | nn.RNNCellBase)
    ]


def hidden_biases(found: Survey) -> list[str]:
    """The last before each hidden activation: a norm's, or else the layer's."""
    named = dict(found.model.named_parameters())
    feeds = (own.norm or own.fed_by[0] for own in found.hidden.values())
    feeds = (re.sub(REPARAMETRISED, "weight", name) for name in feeds)
    guesses = (re.sub(r"weight(?=\w*$)", "bias", name) for name in feeds)
    guesses = (re.sub(r"\b[wW](?=_?\w?\d*$)", "b", name) for name in guesses)
    return [name for name in dict.fromkeys(guesses) if name in named and BIAS.fullmatch(name)]


def left_out(found: Survey) -> list[str]:
    """Parameters that are frozen, or that the optimizer was not given."""
    held = {id(own) for group in found.optimizer.param_groups for own in group["params"]}
    named = (pair for pair in found.model.named_parameters() if pair[1].is_floating_point())
    return [name for name, own in named if not (own.requires_grad and id(own) in held)]


def add_to_optimizer(parts: Parts, parameters: list[Tensor]) -> None:
    if parameters:
        parts.optimizer.add_param_group({**parts.optimizer.param_groups[0], "params": parameters})


ADD_TO_OPTIMIZER = 'optimizer.add_param_group({{**optimizer.param_groups[0], "params": {}}})'


def unfreeze(task: TaskSettings, found: Survey) -> Edit:
    if not task.unfreeze:
        return Edit()
    if not (names := left_out(found)):
        raise refuse("unfreeze", "every parameter is trained already")

    def apply(parts: Parts) -> None:
        held = {id(own) for group in parts.optimizer.param_groups for own in group["params"]}
        freed = [parts.model.get_parameter(name).requires_grad_() for name in names]
        add_to_optimizer(parts, [own for own in freed if id(own) not in held])

    held = {id(own) for group in found.optimizer.param_groups for own in group["params"]}
    frozen = [name for name in names if not found.model.get_parameter(name).requires_grad]
    lines = [for_each(found.model, "p", frozen, "p.requires_grad_()")]
    if missing := [name for name in names if id(found.model.get_parameter(name)) not in held]:
        added = ADD_TO_OPTIMIZER.format("[p]")
        lines += [] if task.optimizer else [for_each(found.model, "p", missing, added)]
    return Edit(apply, "\n".join(filter(None, lines)))


def init(task: TaskSettings, found: Survey) -> Edit:
    """Norms, embeddings and recurrent layers go back to PyTorch's own start."""
    chosen, frozen = INITIALISERS[task.init or ""], bool(task.unfreeze)
    if chosen.then:
        raise refuse("init", f"{chosen.label} is only for the built-in MLP")
    default = task.init == "torch_default"
    drawn = matrices(found, frozen=frozen)
    drawn += recurrent(found, frozen=frozen) * (task.init == "orthogonal")
    owners = {owner(found, name) for name in drawn}
    reset = {
        path: module
        for path, module in found.model.named_modules()
        if type(module).__module__.startswith("torch.nn.modules")
        if hasattr(module, "reset_parameters") and (default or module not in owners)
        if (own := [*module.parameters(False)]) and (frozen or all(p.requires_grad for p in own))
    }
    drawn = [name for name in drawn if owner(found, name) not in reset.values()]
    biases = [
        name
        for name, own in found.model.named_parameters()
        if own.ndim == 1 and BIAS.fullmatch(name) and (frozen or own.requires_grad)
        if owner(found, name) in owners - {*reset.values()}
    ]
    if not (drawn or reset):
        raise refuse("init", "no weights were found that are trained")

    def apply(parts: Parts) -> None:
        for path in reset:
            parts.model.get_submodule(path).reset_parameters()  # type: ignore[operator]
        for name in sorted(drawn, key=found.transposed.__contains__):
            weight = parts.model.get_parameter(name)
            draw = getattr(nn.init, chosen.function)
            draw(weight.mT if name in found.transposed else weight, **chosen.options)
        for name in biases:
            nn.init.zeros_(parts.model.get_parameter(name))

    lines = [
        for_each(found.model, "layer", reset, "layer.reset_parameters()"),
        for_each(
            found.model,
            "w",
            (name for name in drawn if name not in found.transposed),
            chosen.pytorch,
        ),
        for_each(
            found.model,
            "w",
            filter(found.transposed.__contains__, drawn),
            chosen.pytorch.replace("(w", "(w.mT"),
        ),
        for_each(found.model, "b", biases, "nn.init.zeros_(b)"),
    ]
    return joined([Edit(apply), *(Edit(code=line) for line in lines)])


def init_scale(task: TaskSettings, found: Survey) -> Edit:
    frozen, factor = bool(task.unfreeze), task.init_scale or 0.0
    if not (names := matrices(found, frozen=frozen) + recurrent(found, frozen=frozen)):
        raise refuse("init_scale", "no weights were found that are trained")
    return Edit(
        lambda parts: [parts.model.get_parameter(name).data.mul_(factor) for name in names],
        for_each(found.model, "w", names, f"w.data.mul_({factor:g})"),
    )


def bias(task: TaskSettings, found: Survey) -> Edit:
    value = task.bias or 0.0
    if not (names := hidden_biases(found)):
        raise refuse("bias", "no hidden layer has one")
    return Edit(
        lambda parts: [nn.init.constant_(parts.model.get_parameter(name), value) for name in names],
        for_each(found.model, "b", names, f"nn.init.constant_(b, {value:g})"),
    )
