"""Time and peak memory from a CSV file to arrays ready for training.

    python -m benchmarks.speed.reading [--megabytes 100] [--repeats 3] [--shapes tall wide]

Compares `actlab.data.load` with the usual pandas and scikit-learn pipeline for the same job: read,
hold out a fifth, fill, encode, standardise. Each run is a fresh process on one thread, and the two
take turns. Times are medians, given with and without the imports. Needs Linux or macOS.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

Job = Callable[[str], tuple[int, ...]]  # from a path to the shape of the training inputs

# Numeric columns, category columns, and whether the file has semicolons and decimal commas.
SHAPES = {
    "tall": (20, 0, False),
    "mixed": (12, 6, False),
    "commas": (20, 0, True),
    "wide": (10_000, 0, False),
}


def write(path: Path, shape: str, megabytes: float) -> None:
    """One number in a hundred is missing."""
    numbers, categories, commas = SHAPES[shape]
    random = np.random.default_rng(0)
    rows = max(10, 200_000 // numbers)
    names = [f"x{index}" for index in range(numbers + categories)]
    with path.open("w") as file:
        file.write((";" if commas else ",").join([*names, "y"]) + "\n")
        while file.tell() < megabytes * 1e6:
            lines = []
            words = random.choice(["north", "south", "east", "west"], (rows, categories + 1))
            values = random.normal(0, 10, (rows, numbers))
            values[random.random(values.shape) < 0.01] = np.nan
            for row, labels in zip(values.tolist(), words.tolist(), strict=True):
                lines.append(("%.5f," * numbers) % tuple(row) + ",".join(labels) + "\n")
            text = "".join(lines).replace("nan", "")
            file.write(text.replace(",", ";").replace(".", ",") if commas else text)


def with_actlab() -> Job:
    import pandas  # noqa: F401  Arrow imports it on first use, which would count as reading
    import pyarrow.compute  # noqa: F401

    from actlab.data import load

    return lambda path: load(path).x_train.shape


def with_pandas() -> Job:
    import pandas as pd
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def job(path: str) -> tuple[int, ...]:
        commas = SHAPES[Path(path).stem][2]
        frame = pd.read_csv(path, sep=";" if commas else ",", decimal="," if commas else ".")
        y, _ = pd.factorize(frame.pop("y"))
        train, val, _, _ = train_test_split(frame, y, test_size=0.2, random_state=0)
        encode = make_column_transformer(
            (SimpleImputer(), make_column_selector(dtype_include="number")),
            (OneHotEncoder(sparse_output=False), make_column_selector(dtype_exclude="number")),
        )
        pipeline = make_pipeline(encode, StandardScaler())
        x_train = pipeline.fit_transform(train).astype(np.float32)
        pipeline.transform(val).astype(np.float32)
        return x_train.shape

    return job


TOOLS = {"actlab": with_actlab, "pandas": with_pandas}


def measure(tool: str, path: str) -> None:
    start = time.perf_counter()
    job = TOOLS[tool]()
    imported = time.perf_counter()
    shape = job(path)
    end = time.perf_counter()
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    print(json.dumps({"work": end - imported, "all": end - start, "peak": peak, "shape": shape}))


def compare(path: Path, repeats: int) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    runs: dict[str, list[dict]] = {tool: [] for tool in TOOLS}
    for _ in range(repeats):
        for tool, results in runs.items():
            command = [sys.executable, __file__, "--measure", tool, str(path)]
            results.append(json.loads(subprocess.check_output(command, env=environment)))
    medians = {}
    for tool, results in runs.items():
        work, whole, peak = (median(run[key] for run in results) for key in ("work", "all", "peak"))
        medians[tool] = np.array([work, whole])
        print(
            f"{path.stem:7}{tool:8}{work:6.2f} s, {whole:5.2f} s with imports, {peak:5.0f} MB,"
            f" training inputs {results[0]['shape']}"
        )
    work, whole = medians["pandas"] / medians["actlab"]
    print(f"{path.stem:7}speed-up{work:6.2f} x, {whole:5.2f} x with imports", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
        return
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{shape}.csv")
            write(path, shape, options.megabytes)
            compare(path, options.repeats)


if __name__ == "__main__":
    main()
