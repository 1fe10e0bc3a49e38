"""How often the verdict is right, and how often the top fix cures.

    python -m benchmarks.accuracy.diagnosis [FILE] [--fixes] [--watch] [--live]

FILE is one of the .jsonl files in benchmarks/cases/injected_faults, by default sample.jsonl. The
labels are model-labelled.
"""

import argparse
import json
from collections import Counter
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from rich.progress import track

import actlab
from actlab.diagnose import SICK, diagnose
from actlab.studies.train import train_for_verdicts, train_together
from benchmarks.cases import injected_faults
from testbed.watched import watch_settings

Case = dict[str, Any]

# Added to the seed; fixes are tried on the seed itself and the two after it. A seed also fixes the
# split, so one alone can be unlucky for every case on the same data.
NEW_SEEDS = range(100, 105)


def flickers(run: actlab.Run) -> bool:
    """Whether, frame by frame, the verdict ever came back to one that it had left."""
    recording = run.recording
    live = (diagnose(recording.until(i)).verdict for i in range(len(recording.frames)))
    shown = [verdict for verdict, _ in groupby(live)]
    return len(shown) > len(set(shown))


def examine(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    """Trains one case, and returns its row: the `right` verdict, the one `given`, and the rest."""
    experiment = actlab.Experiment(**case["settings"], seed=options.seed)
    if options.watch:
        run = watch_settings(case["settings"], options.seed)
    else:
        (run,) = train_together([experiment], verdict_only=True)
    allowed = case.get("verdicts") or [case["verdict"]]  # a mild fault may have two right names
    right = run.verdict if run.verdict in allowed else allowed[0]
    row = {"family": case["family"], "right": right, "given": run.verdict}
    if options.live:
        row["flickers"] = flickers(run)
        row["agrees"] = train_for_verdicts([experiment])[0].verdict == run.verdict
    if options.fixes and right in SICK:
        top = actlab.try_fixes(run)[0]
        again = [experiment.replace(**top.changes, seed=options.seed + n) for n in NEW_SEEDS]
        retrained = train_together(again, 2, verdict_only=True)
        scores = [fixed_run.history.val_score.iloc[-1] for fixed_run in retrained]
        cures = [score >= case["cured_at"] for score in scores]
        row |= {"fix": top.label, "score": scores[0], "cured": cures[0], "cures": cures}
        row |= {"touches": bool(top.changes.keys() & case["fault"]), "size": len(top.changes)}
    return row


def share(name: str, flags: pd.Series) -> None:
    """Prints how many of the flags are true."""
    if len(flags):
        print(f"{name}: {flags.astype(bool).sum()} of {len(flags)}, {flags.mean():.1%}")


def report(rows: pd.DataFrame) -> None:
    sick, healthy = rows[rows.right != "healthy"], rows[rows.right == "healthy"]
    confusion = pd.crosstab(rows.right, rows.given).rename(columns=lambda name: name[:7])
    print(confusion.to_string(), end="\n\n")
    share("right verdict on sick cases", sick.given == sick.right)
    share("sick cases called healthy", sick.given == "healthy")
    share("false alarms on healthy cases", healthy.given.isin(SICK))
    share("healthy cases left undetermined", healthy.given == "undetermined")
    missed = rows.given != rows.right
    if "flickers" in rows:
        share("live verdicts that came back to one they had left", rows.flickers)
        share("the same verdict in a sweep", rows.agrees)
    if "cured" in rows:
        share("cured by the top fix on a new seed (target 98%)", sick.cured)
        share(f"the same over {len(NEW_SEEDS)} new seeds", sick.cures.explode())
        share("top fix touches the injected fault", sick.touches)
        print("settings changed by the top fix:", dict(Counter(sick["size"].astype(int))))
        missed |= rows.cured.eq(False)
    if missed.any():
        print("\nMissed, by line of the file:", rows[missed].to_string(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the diagnosis on labelled cases.")
    sample = Path(injected_faults.__file__).with_name("sample.jsonl")
    parser.add_argument("file", type=Path, nargs="?", default=sample)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--live", action="store_true", help="measure flicker, and few frames")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--fixes", action="store_true", help="try fixes, and retrain the top one")
    how.add_argument("--watch", action="store_true", help="train in plain PyTorch, watched")
    options = parser.parse_args()

    torch.set_num_threads(1)
    cases = [json.loads(line) for line in options.file.read_text(encoding="utf-8").splitlines()]
    with TemporaryDirectory() as home, patch.dict("os.environ", ACTLAB_HOME=home):
        rows = [examine(case, options) for case in track(cases, "Cases", transient=True)]
    report(pd.DataFrame(rows, index=range(1, len(rows) + 1)))


if __name__ == "__main__":
    main()
