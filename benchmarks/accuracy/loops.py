"""How often `watch` names a publicly reported mistake, and leaves a sound training alone.

    python -m benchmarks.accuracy.loops [first|second] [--seed N]

The argument is the set that the cases were collected in. The labels are model-labelled.
"""

import argparse
from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from rich.progress import track

import actlab
from actlab.diagnose import SICK
from benchmarks.accuracy.diagnosis import share
from benchmarks.cases import reported_mistakes, sound_trainings
from benchmarks.cases.records import CASE_SETS, ReportedMistake, Script, SoundTraining
from testbed.watched import watch_script


def examine(build: Callable[..., Script], seed: int, **options: bool) -> dict[str, Any]:
    """Returns one case's row of results. `given` is the verdict that it was given."""
    try:
        run, result = watch_script(build, seed, **options)
    except actlab.InputError as error:
        return {"case": build.__name__, "given": "refused", "summary": str(error)}
    return {
        "case": build.__name__,
        "given": run.verdict,
        "result": result,
        "summary": run.diagnosis.summary,
    }


def examine_all(
    cases: Sequence[ReportedMistake | SoundTraining], seed: int, **options: bool
) -> pd.DataFrame:
    rows = [examine(case.build, seed, **options) for case in track(cases, transient=True)]
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the diagnosis on watched loops.")
    parser.add_argument("set", choices=CASE_SETS, nargs="?", default="first")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    case_set = CASE_SETS[options.set]
    mistakes = [case for case in reported_mistakes.CASES if case.collected_in == case_set]
    trainings = [case for case in sound_trainings.CASES if case.collected_in == case_set]

    torch.set_num_threads(1)
    with TemporaryDirectory() as home, patch.dict("os.environ", ACTLAB_HOME=home):
        broken = examine_all(mistakes, options.seed, fixed=False)
        fixed = examine_all(mistakes, options.seed, fixed=True)
        sound = examine_all(trainings, options.seed)
    named = pd.Series(
        [given in case.verdicts for given, case in zip(broken.given, mistakes, strict=True)]
    )
    if case_set.tuned_on:
        print("The rules were tuned on these cases, so expect less on others.")
    share("mistakes named (target 90%)", named)
    share("mistakes called healthy (target 0)", broken.given == "healthy")
    share("fixed forms with a problem (target 0)", fixed.given.isin(SICK))
    share("sound trainings with a problem (target 0)", sound.given.isin(SICK))
    share("sound trainings left undetermined", sound.given == "undetermined")
    missed = [broken[~named], fixed[fixed.given != "healthy"], sound[sound.given != "healthy"]]
    print(pd.concat(missed, keys=["broken", "fixed", "sound"]).to_string())


if __name__ == "__main__":
    main()
