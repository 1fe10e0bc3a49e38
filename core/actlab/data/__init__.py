"""Built-in data sets and users' files, split and scaled for training."""

from functools import lru_cache

from actlab.data.builtin import BUILT_IN
from actlab.data.split import Split, split

__all__ = ["BUILT_IN", "Split", "load"]


@lru_cache(maxsize=16)
def load(
    dataset: str,
    target: str | None = None,
    task: str = "auto",
    *,
    normalize: bool = True,
    seed: int = 0,
) -> Split:
    """The rows of a built-in set or a file. The arrays are shared: do not write to them."""
    x, y = BUILT_IN[dataset].make()
    classes = tuple(map(str, range(y.max() + 1))) if y.dtype.kind == "i" else ()
    return split(x, y, classes, normalize=normalize, seed=seed)
