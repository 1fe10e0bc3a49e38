"""The commands. Heavy imports wait inside them, so that `--help` answers at once."""

import functools
import inspect
import io
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from actlab import resources
from actlab.errors import InputError, printable
from actlab.settings.experiment import SETTINGS, Experiment, choices, parse_setting
from actlab.settings.grid import parse_values, usual
from actlab.settings.stress import ACTIVATIONS, SEEDS

if TYPE_CHECKING:
    import pandas as pd

SICK_EXIT, ERROR_EXIT = 1, 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ExperimentFile = Annotated[
    Path | None,
    typer.Argument(help="An experiment in TOML. Flags override it.", show_default=False),
]
Exports = Annotated[
    list[Path] | None,
    typer.Option("--export", help="Write a .html, .csv, .json or .zip file. May be repeated."),
]
Scheduler = Annotated[
    str | None, typer.Option(help="A Dask scheduler to run on.", metavar="ADDRESS")
]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command. Its **settings become a flag for each field of Experiment."""

    @functools.wraps(function)
    def checked(**arguments: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows is not UTF-8
            sys.stdout.reconfigure(errors="replace")
        try:
            function(**{name: value for name, value in arguments.items() if value is not None})
        except (InputError, OSError) as error:
            typer.echo(f"Error: {printable(error)}", err=True)
            raise typer.Exit(ERROR_EXIT) from None

    own = list(inspect.signature(function).parameters.values())
    if own[-1].kind is inspect.Parameter.VAR_KEYWORD:
        own[-1:] = [_flag(name) for name in Experiment.model_fields]
    vars(checked)["__signature__"] = inspect.Signature(own)
    checked.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return app.command()(checked)


def _flag(name: str) -> inspect.Parameter:
    field, flag = Experiment.model_fields[name], name.replace("_", "-")
    text = SETTINGS[name].help
    if choices(name):
        text += f" ({', '.join(choices(name))})"
    if field.default not in (None, ()):
        text += f"  [default: {field.default}]"
    switch = field.annotation is bool
    names = f"--{flag}/--no-{flag}" if switch else f"--{flag}"
    option = typer.Option(names, help=text, show_default=False, metavar=None if switch else "VALUE")
    annotation = Annotated[bool | None, option] if switch else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parsed(name: str, value: Any) -> Any:
    return parse_setting(name, value) if isinstance(value, str) else value


def _experiment(file: Path | None, settings: dict[str, Any]) -> Experiment:
    parsed = {name: _parsed(name, value) for name, value in settings.items()}
    return (Experiment.load(file) if file else Experiment()).replace(**parsed)


def _keep(table: "pd.DataFrame", paths: list[Path], export: Callable[[Path], Path]) -> list[Path]:
    """Export a study. With nowhere to go, or if that fails, its table is kept under the home."""
    from actlab.report.export import table_csv
    from actlab.store import home
    from actlab.store.folder import write_whole

    spare = home.home() / "sweeps" / f"{home.new_folder().name}.csv"
    try:
        if paths:
            return list(map(export, paths))
    except (InputError, OSError) as error:
        write_whole(spare, table_csv(table))
        raise InputError(f"{error}. The results are in {spare}") from None
    write_whole(spare, table_csv(table))
    return [spare]


@app.callback(invoke_without_command=True)
def dashboard(
    context: typer.Context,
    port: Annotated[
        int | None, typer.Option(help="The dashboard's port.", min=1, max=65535)
    ] = None,
    task: Annotated[
        Path | None,
        typer.Option(
            help="A Python file that sets `task = actlab.Task(...)`, to open in the dashboard.",
            exists=True,
            dir_okay=False,
            resolve_path=True,
        ),
    ] = None,
) -> None:
    """See what an activation does inside a network. Without a command, opens the dashboard."""
    if context.invoked_subcommand is None:
        page = os.fspath(resources.folder("dashboard") / "app.py")
        options = ["--server.port", str(port)] if port else []
        options += ["--", "--task", os.fspath(task)] if task else []
        sys.argv = ["streamlit", "run", page, *options]
        runpy.run_module("streamlit", run_name="__main__")
    elif task:
        raise typer.BadParameter(
            "it opens the dashboard, and takes no command", param_hint="--task"
        )


@command
def train(
    file: ExperimentFile = None,
    export: Exports = None,
    fix: Annotated[bool, typer.Option("--fix", help="Try fixes, and rank them.")] = False,
    **settings: Any,
) -> None:
    """Train one network, and say what is wrong with it."""
    experiment = _experiment(file, settings)
    from actlab import terminal
    from actlab.report import export as exports
    from actlab.store import home
    from actlab.studies import fixes
    from actlab.studies import train as training

    paths = [exports.check(path, exports.FORMATS, [experiment.dataset]) for path in export or ()]
    terminal.show_data(experiment)
    with terminal.progress("Training", experiment.steps) as advance:
        run = training.train(experiment, folder=home.new_folder(), progress=advance)
    terminal.show_run(run, advice=not fix)
    if fix:
        fixes.try_fixes(run)
        terminal.show_fixes(run)
    terminal.show_files(run.folder, map(run.export, paths))


@command
def sweep(
    file: ExperimentFile = None,
    export: Annotated[Path | None, typer.Option(help="Write the table to a .csv file.")] = None,
    scheduler: Scheduler = None,
    **settings: Any,
) -> None:
    """Train every combination of some settings. If interrupted, the same command resumes.

    Give a flag several values (--activation relu,tanh) or a range (--lr 0.0001..1/16) to vary it.
    With none varied, it maps --init-scale against --lr.
    """
    axes = {}
    for name, text in list(settings.items()):
        values = (
            parse_values(name, text)
            if isinstance(text, str) and name not in ("target", "columns")
            else [text]
        )
        if len(values) > 1:
            axes[name] = [_parsed(name, value) for value in values]
            del settings[name]
        elif values:
            settings[name] = values[0]
    experiment = _experiment(file, settings)
    free = [name for name in ("init_scale", "lr") if name not in settings]
    axes = axes or {name: parse_values(name, usual(name)) for name in free}
    from actlab import terminal
    from actlab.report import export as exports
    from actlab.studies import sweep as sweeps

    formats = {".csv": exports.table_csv}
    datasets = axes.get("dataset", [experiment.dataset])
    paths = [exports.check(export, formats, datasets)] if export else []
    with terminal.progress("Sweeping", None) as advance:
        table = sweeps.sweep(experiment, scheduler=scheduler, progress=advance, **axes)
    written = _keep(table, paths, lambda path: exports.write(path, formats, table, datasets))
    terminal.show_sweep(table, list(axes))
    terminal.show_files(None, written)


@command
def stress(
    file: ExperimentFile = None,
    export: Annotated[
        list[Path] | None, typer.Option(help="Write a .html, .csv or .json file. May be repeated.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to try.", min=1)] = SEEDS,
    scheduler: Scheduler = None,
    **settings: Any,
) -> None:
    """See where each activation breaks: deep, with large steps or weights, with a negative bias,
    or on unscaled data. Choose them with --activation relu,tanh; formulas work too."""
    names = parse_values("activation", settings.pop("activation", ",".join(ACTIVATIONS)))
    experiment = _experiment(file, settings)
    from actlab import terminal
    from actlab.report import export as exports
    from actlab.report.stress import FORMATS
    from actlab.studies import sweep as sweeps

    paths = [exports.check(path, FORMATS, [experiment.dataset]) for path in export or ()]
    terminal.show_data(experiment)
    with terminal.progress("Training", None) as advance:
        found = sweeps.stress(experiment, names, seeds=seeds, scheduler=scheduler, progress=advance)
    written = _keep(found.table, paths, found.export)
    terminal.show_stress(found)
    terminal.show_files(None, written)


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    script: Annotated[Path, typer.Argument(help="A Python script.", exists=True, dir_okay=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    layers: Annotated[
        list[str] | None, typer.Option(help="Measure only under this module path. May be repeated.")
    ] = None,
    every: Annotated[int | None, typer.Option(help="Steps between frames.", min=1)] = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="When it ends, try fixes on copies of its models.")
    ] = False,
    seconds: Annotated[float | None, typer.Option(help="A time budget for --fix.", min=1)] = None,
) -> None:
    """Run a script once, unchanged, and watch each model that it trains."""
    from actlab.launch.command import watch_script

    exit_code = watch_script(
        script, arguments or [], layers=layers or None, every=every, fix=fix, seconds=seconds
    )
    raise typer.Exit(exit_code)


@command
def report(
    run: Annotated[str, typer.Argument(help="A run's folder, zip or id.", show_default=False)],
    export: Exports = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 unless the run is healthy.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Like --check, and a warning fails too.")
    ] = False,
) -> None:
    """Show a saved or watched run's verdict, and export it."""
    from actlab import terminal
    from actlab.run import load

    opened = load(run)
    terminal.show_run(opened, advice=not any(fix.works for fix in opened.fixes))
    terminal.show_fixes(opened)
    terminal.show_files(None, map(opened.export, export or ()))
    if (check and opened.verdict != "healthy") or (strict and opened.state != "healthy"):
        raise typer.Exit(SICK_EXIT)
