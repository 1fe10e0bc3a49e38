"""Makes a flag of each field of `Experiment`, and an experiment from those flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from actlab.settings.experiment import SETTINGS, Experiment, choices
from actlab.settings.grid import parse_values
from actlab.settings.parsing import parse_setting

# A comma in these settings is part of one value, so a sweep cannot vary them.
NEVER_SWEPT = ("target", "columns")


def signature_with_flags(function: Callable[..., None]) -> inspect.Signature:
    """Return a function's signature, with one parameter a setting in place of its **settings."""
    parameters = list(inspect.signature(function).parameters.values())
    if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        parameters.pop()
        parameters += [_parameter_for(name) for name in Experiment.model_fields]
    return inspect.Signature(parameters)


def _parameter_for(name: str) -> inspect.Parameter:
    """Return the parameter from which Typer makes a setting's flag.

    Its default is None, so that a flag which is not given leaves a file's value alone. All but
    switches arrive as text, since a sweep takes lists and ranges.
    """
    flag = name.replace("_", "-")
    annotation: Any
    if Experiment.model_fields[name].annotation is bool:
        switch = typer.Option(f"--{flag}/--no-{flag}", help=_help_for(name), show_default=False)
        annotation = Annotated[bool | None, switch]
    else:
        text = typer.Option(f"--{flag}", help=_help_for(name), show_default=False, metavar="VALUE")
        annotation = Annotated[str | None, text]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _help_for(name: str) -> str:
    text = SETTINGS[name].help
    if choices(name):
        text += f" ({', '.join(choices(name))})"
    default = Experiment.model_fields[name].default
    if default not in (None, ()):
        text += f"  [default: {default}]"
    return text


def experiment_from(file: Path | None, settings: dict[str, Any]) -> Experiment:
    """Return the experiment in a file, or the default one, with the flags' settings over it."""
    changes = {name: _parse(name, value) for name, value in settings.items()}
    experiment = Experiment.load(file) if file else Experiment()
    return experiment.replace(**changes)


def split_fixed_and_varied(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Sort a sweep's flags into those that have one value and those that have several."""
    fixed = {}
    varied = {}
    for name, given in settings.items():
        if not isinstance(given, str) or name in NEVER_SWEPT:
            fixed[name] = given
            continue
        values = parse_values(name, given)
        if len(values) > 1:
            varied[name] = [_parse(name, value) for value in values]
        elif len(values) == 1:
            fixed[name] = values[0]
        else:
            fixed[name] = given
    return fixed, varied


def _parse(name: str, value: Any) -> Any:
    return parse_setting(name, value) if isinstance(value, str) else value
