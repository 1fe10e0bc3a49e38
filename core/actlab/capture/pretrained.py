"""Tells weights that have been trained from fresh ones."""

from torch import Tensor, nn

from actlab.capture.tensors import local_part

CHECKED_TENSORS = 4  # the first so many norms, and the first so many matrices
GAIN_SPREAD = 0.03  # a norm is trained if its gains' deviation is over this share of their size
CORNER_SIZE = 128  # only this many rows and columns of a matrix are looked at
LEAST_SIZE = 8  # rows and columns; a smaller matrix is passed over
# A matrix is trained if its concentration, which is near 1 for independent entries, is above
# STRUCTURED + NOISE_MARGIN / sqrt(entries). The second term allows for chance in a small one.
STRUCTURED = 1.05
NOISE_MARGIN = 8


def looks_trained(model: nn.Module) -> bool:
    """Tell whether a model's weights look trained.

    A fresh norm has the same gain for all its units, and a fresh matrix has independent entries.
    """
    gains = [local_part(norm.get_parameter("weight")) for norm in filter(_is_norm, model.modules())]
    if any(_gains_differ(gain) for gain in gains[:CHECKED_TENSORS]):
        return True
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return any(_is_structured(local_part(weight)) for weight in weights[:CHECKED_TENSORS])


def _is_norm(module: nn.Module) -> bool:
    """Go by the name of the class, since libraries bring norms of their own."""
    if "Norm" not in type(module).__name__:
        return False
    return isinstance(getattr(module, "weight", None), nn.Parameter)


def _gains_differ(gain: Tensor) -> bool:
    return gain.numel() > 1 and bool(gain.std() > GAIN_SPREAD * gain.abs().mean())


def _is_structured(weight: Tensor) -> bool:
    """Tell whether a few directions stand out in a matrix more than they would by chance.

    With m × n independent entries, tr(G²) / tr(G)² of the Gram matrix G is near (m + n + 1) / mn.
    """
    matrix = weight.flatten(1)[:CORNER_SIZE, :CORNER_SIZE].float()
    m, n = matrix.shape
    if min(m, n) < LEAST_SIZE:
        return False
    if (matrix == matrix[0, 0]).all():  # a constant is an initialisation too
        return False
    matrix = matrix - matrix.mean()
    gram = matrix @ matrix.T
    concentration = gram.square().sum() / gram.trace().square() * m * n / (m + n + 1)
    return bool(concentration > STRUCTURED + NOISE_MARGIN / (m * n) ** 0.5)
