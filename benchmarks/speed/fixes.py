"""How long it takes to try fixes for digits at 6×64 with a learning rate of 0.1.

    python -m benchmarks.speed.fixes

The first attempt includes starting the helper processes; the second finds them waiting.
"""

import time

import psutil

import actlab
from actlab.studies.fixes import trials
from actlab.studies.parallel import cores

TARGET_SECONDS = 10  # on two cores


def cpu_seconds() -> float:
    """Returns the CPU time of this process and its helpers."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children(recursive=True)))


def main() -> None:
    run = actlab.train(actlab.Experiment(dataset="digits", depth=6, width=64, lr=0.1))
    for attempt in ("first", "second"):
        start, cpu = time.perf_counter(), cpu_seconds()
        arrivals = [time.perf_counter() - start for _ in trials(run)]
        print(
            f"{attempt} attempt on {cores()} cores: {arrivals[-1]:.1f} s "
            f"(target {TARGET_SECONDS} s), "
            f"{cpu_seconds() - cpu:.1f} s of CPU, first result after {arrivals[0]:.1f} s"
        )
    for fix in run.fixes:
        print(
            f"{fix.val_score:6.1%}  {'works' if fix.works else 'fails'}  {fix.label}: {fix.verdict}"
        )


if __name__ == "__main__":
    main()
