"""Runs a user's script as Python would, and watches what it trains: `actlab watch` starts this.

It imports next to nothing before the script does, since a script may set the environment first.
"""

import functools
import importlib.util
import json
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


class Launch:
    """An import hook that waits for torch, and then for an optimizer or a backward pass."""

    def __init__(self, script: str, options: dict[str, Any]) -> None:
        self._script, self._options = script, options
        self._fix, self._seconds = options.pop("fix"), options.pop("seconds")
        self._discovery: Any = None

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(place, self)  # a library may only be asking whether torch is there
        if spec and (loader := spec.loader):
            vars(loader)["exec_module"] = _followed_by(loader.exec_module, self._on_torch)
        return spec

    def finish(self, *, stopped: bool) -> None:
        if self._discovery or not stopped:
            self._tell("finish", stopped=stopped)

    def try_fixes(self) -> None:
        """On stderr, like all that is said of a script."""
        if not (self._fix and self._discovery):
            return
        from actlab import terminal
        from actlab.errors import InputError
        from actlab.studies.fixes import try_fixes

        terminal.console.stderr = True
        for run in self._discovery.trained():
            try:
                terminal.say(f"Trying fixes for {run.name}.", style="bold")
                try_fixes(run, seconds=self._seconds)
                terminal.show_fixes(run)
            except InputError as error:
                terminal.say(f"No fixes were tried: {error}.")

    def _on_torch(self, torch: Any) -> None:
        sys.meta_path.remove(self)
        kind, backward = torch.optim.Optimizer, torch.autograd.backward

        def on_optimizer(optimizer: object, *_: object, **__: object) -> None:
            torch.autograd.backward = backward
            self._tell("on_optimizer", optimizer)

        def on_backward(*_: object, **__: object) -> None:
            torch.autograd.backward = backward
            self._tell("on_backward")

        kind.__init__ = _followed_by(kind.__init__, on_optimizer)
        torch.autograd.backward = _followed_by(backward, on_backward)

    def _tell(self, what: str, *args: object, **kwargs: object) -> None:
        try:
            if self._discovery is None:
                from actlab.watching.discovery import Discovery

                self._discovery = Discovery(self._script, fix=self._fix, **self._options)
            getattr(self._discovery, what)(*args, **kwargs)
        except Exception as error:
            print(f"Activation Lab: {error!r}. The script is not affected.", file=sys.stderr)


def _followed_by(function: Callable, then: Callable) -> Callable:
    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        then(*args, **kwargs)
        return result

    return both


def main() -> None:
    options, *sys.argv = sys.argv[1:]
    script = sys.argv[0]
    sys.path.insert(0, str(Path(script).resolve().parent))
    sys.meta_path.insert(0, launch := Launch(script, json.loads(options)))
    stopped, interrupted = True, False
    try:
        runpy.run_path(script, run_name="__main__")
        stopped = False
    except SystemExit as leaving:
        stopped = bool(leaving.code)
        raise
    except KeyboardInterrupt:
        interrupted = True
        raise
    except Exception as error:
        own = error.__traceback__
        while own and own.tb_frame.f_code.co_filename != script:  # without our own frames
            own = own.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)
    finally:
        launch.finish(stopped=stopped)
        if not interrupted:
            launch.try_fixes()


if __name__ == "__main__":
    main()
