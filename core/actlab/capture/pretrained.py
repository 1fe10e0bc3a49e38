"""Tells weights that have been trained from fresh ones."""

from torch import Tensor, nn

from actlab.capture.tensors import local


def looks_trained(model: nn.Module) -> bool:
    """Fresh norms have one gain for all their units, and a fresh matrix has independent entries."""
    gains = [local(m.get_parameter("weight")) for m in model.modules() if _is_norm(m)]
    if any(bool(gain.std() > 0.03 * gain.abs().mean()) for gain in gains[:4] if gain.numel() > 1):
        return True
    matrices = [local(own).flatten(1)[:128, :128] for own in model.parameters() if own.ndim > 1]
    return any(_is_structured(own.float()) for own in matrices[:4] if min(own.shape) >= 8)


def _is_norm(module: nn.Module) -> bool:
    """Libraries bring their own."""
    return "Norm" in type(module).__name__ and isinstance(
        getattr(module, "weight", None), nn.Parameter
    )


def _is_structured(matrix: Tensor) -> bool:
    """For m × n independent entries, tr(G²) / tr(G)² of the Gram matrix is near (m + n) / mn."""
    if (matrix == matrix[0, 0]).all():  # a constant is an initialisation too
        return False
    matrix, (m, n) = matrix - matrix.mean(), matrix.shape
    gram = matrix @ matrix.T
    ratio = gram.square().sum() / gram.trace().square() * m * n / (m + n + 1)
    return bool(ratio > 1.05 + 8 / (m * n) ** 0.5)
