"""Finds an activation's zero, flat and saturated regions from the function itself.

The function is evaluated on a grid, and each point is called sloped, flat or zero. Each run of like
points becomes a `Segment`, whose end is then narrowed down. So ReLU has a zero segment up to and
including 0, and a sloped one after it. No activation needs to be known by name.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from actlab.errors import InputError
from actlab.recording import CURVE_X, Curve, Segment

# A point is flat if its slope lies between these two shares of the steepest slope. Swish and GELU
# dip to about −0.11, and count as flat there. The far side of |x| or sin x passes as much gradient
# as the near side, and does not.
FLAT_MOST_SLOPE = 0.05
FLAT_LEAST_SLOPE = -0.25

GRID_REACH = 32  # the grid runs from minus this to plus this
GRID_POINTS_PER_UNIT = 64  # a power of two, so that every point is exact, and 0 and 6 are on it
USUAL_REACH = 8  # within this, the function must be finite, and its steepest slope is taken
FAR = 1e5  # where a tail has levelled off, if it ever does
LEVEL_TOLERANCE = 1e-3  # a tail is level if it changes by less between FAR and ten times as far
NEARLY_ZERO = 1e-6
LARGEST_BOUND = 1e3  # a function that exceeds this is taken to be unbounded
NARROWING_ROUNDS = 4  # each makes the gap around a boundary NARROWING_STEPS times smaller
NARROWING_STEPS = 256

# The kinds of point.
SLOPED = 0
FLAT = 1
ZERO = 2  # flat, and truly zero

Function = Callable[[Tensor], Tensor]


def slope(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return an elementwise function's values and slopes at `x`, whatever the gradient mode."""
    with torch.inference_mode(False), torch.enable_grad():
        x = x.detach().clone().requires_grad_()
        y = function(x.clone())  # the function may work in place
        slopes = torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(x)
        return y.detach(), slopes


def derive(function: Function) -> Curve:
    """Derive the curve of an elementwise function that accepts float64."""
    half = GRID_REACH * GRID_POINTS_PER_UNIT
    x = torch.arange(-half, half + 1, dtype=torch.float64) / GRID_POINTS_PER_UNIT
    values, slopes = slope(function, x)
    steepest = _steepest_slope(x, values, slopes)
    classify = partial(_classify, function, steepest, _has_true_zero(values))
    kinds, ends = _runs(classify, x)
    tails = _tail_values(function)

    reached = torch.cat([values, tails]).nan_to_num()
    # A function is unbounded if its tails go far beyond all that it reaches on the grid.
    bound = min(2 * float(values.nan_to_num().abs().max()) + 1, LARGEST_BOUND)
    low, high = float(reached.min()), float(reached.max())
    drawn_values, drawn_slopes = slope(function, torch.from_numpy(CURVE_X))
    return Curve(
        segments=_segments(kinds, ends, tails, steepest),
        values=tuple(drawn_values.tolist()),
        slopes=tuple(drawn_slopes.tolist()),
        steepest=abs(steepest),
        low=-math.inf if low < -bound else round(low, 4),
        high=math.inf if high > bound else round(high, 4),
        linear=bool(steepest and (slopes - steepest).abs().max() < 1e-9),
    )


def _steepest_slope(x: Tensor, values: Tensor, slopes: Tensor) -> float:
    """Return the steepest slope near 0, with its sign. Refuse a function that has holes there."""
    is_near = x.abs() <= USUAL_REACH
    holes = x[is_near & ~(values.isfinite() & slopes.isfinite())]
    if len(holes):
        raise InputError(f"it has no finite value and slope at x = {holes[holes.abs().argmin()]:g}")
    return float(slopes[is_near][slopes[is_near].abs().argmax()])


def _has_true_zero(values: Tensor) -> bool:
    """Tell whether the function rises clear of a run of zeros, within half a unit of it.

    ReLU does. GELU only rounds to 0 far below, where all values around are tiny too.
    """
    in_run_of_zeros = (values[:-1] == 0) & (values[1:] == 0)
    reach = GRID_POINTS_PER_UNIT // 2
    largest_nearby = functional.max_pool1d(
        values.abs()[None], 2 * reach + 1, stride=1, padding=reach
    )[0, :-1]
    return bool(in_run_of_zeros.all() or (largest_nearby[in_run_of_zeros] > NEARLY_ZERO).any())


def _classify(function: Function, steepest: float, has_true_zero: bool, x: Tensor) -> Tensor:
    """Return the kind of each point: SLOPED, FLAT or ZERO."""
    values, slopes = slope(function, x)
    relative_slopes = slopes / steepest if steepest else torch.zeros_like(slopes)
    is_flat = (relative_slopes <= FLAT_MOST_SLOPE) & (relative_slopes >= FLAT_LEAST_SLOPE)
    kinds = torch.where(is_flat, FLAT, SLOPED)
    if has_true_zero:
        kinds[is_flat & (values == 0)] = ZERO
    return kinds


def _runs(classify: Function, x: Tensor) -> tuple[list[int], list[tuple[float, bool]]]:
    """Return the kind of each run of like points, and its end with whether that belongs to it."""
    kinds = classify(x)
    before, inner, after = kinds[:-2], kinds[1:-1], kinds[2:]
    is_alone = (inner != before) & (inner != after)  # one point, as at the tip of |x|, is no region
    kinds[1:-1] = torch.where(is_alone, before, inner)
    last_points = (kinds[:-1] != kinds[1:]).nonzero().flatten()
    ends = _narrow_boundaries(classify, x[last_points], x[last_points + 1])
    return [*kinds[last_points].tolist(), int(kinds[-1])], [*ends, (math.inf, True)]


def _narrow_boundaries(classify: Function, left: Tensor, right: Tensor) -> list[tuple[float, bool]]:
    """Find the change of kind between each pair of grid points, as an end of the left run.

    A boundary on a grid point stays exact. If the right point never moves, the boundary is that
    point, and the left run is open: it does not include its end.
    """
    grid_right = right
    boundaries = torch.arange(len(left))
    fractions = torch.linspace(0, 1, NARROWING_STEPS + 1, dtype=torch.float64)
    for _ in range(NARROWING_ROUNDS):
        points = torch.lerp(left[:, None], right[:, None], fractions)  # (boundaries, fractions)
        kinds = classify(points.flatten()).view(points.shape)
        first_changed = (kinds != kinds[:, :1]).to(torch.uint8).argmax(dim=1).clamp(min=1)
        left, right = points[boundaries, first_changed - 1], points[boundaries, first_changed]
    is_open = right == grid_right
    ends = torch.where(is_open, right, left)
    return list(zip(ends.tolist(), (~is_open).tolist(), strict=True))


def _tail_values(function: Function) -> Tensor:
    """Return two values far below 0 and two far above it, from left to right."""
    far, _ = slope(function, torch.tensor([-10 * FAR, -FAR, FAR, 10 * FAR], dtype=torch.float64))
    if far.isfinite().all():
        return far
    # An exponential inside the function has overflowed, so on that side, nearer points must do.
    nearer, _ = slope(function, far.new_tensor([-64, -48, 48, 64], dtype=torch.float64))
    side_is_finite = far.view(2, 2).isfinite().all(1, keepdim=True)
    return torch.where(side_is_finite, far.view(2, 2), nearer.view(2, 2)).flatten()


def _segments(
    kinds: list[int], ends: list[tuple[float, bool]], tails: Tensor, steepest: float
) -> tuple[Segment, ...]:
    """Describe each run. Only the flat runs outside all sloped ones can be saturated or off."""
    farthest_below, far_below, far_above, farthest_above = tails.tolist()
    is_level_below = abs(farthest_below - far_below) < LEVEL_TOLERANCE
    is_level_above = abs(farthest_above - far_above) < LEVEL_TOLERANCE
    is_rectifier = steepest != 0 and _is_rectifier(kinds)
    # A rectifier that levels off at 0 is off there, and not saturated. ELU, at −1, is both.
    rests_at_zero = is_rectifier and abs(farthest_below) < NEARLY_ZERO
    saturates_below = is_level_below and not rests_at_zero

    segments = []
    for index, (kind, (end, closed)) in enumerate(zip(kinds, ends, strict=True)):
        has_slope_below, has_slope_above = SLOPED in kinds[: index + 1], SLOPED in kinds[index:]
        is_lower_tail = has_slope_above and not has_slope_below
        is_upper_tail = has_slope_below and not has_slope_above
        levels_off = (is_lower_tail and saturates_below) or (is_upper_tail and is_level_above)
        segments.append(
            Segment(
                end=end,
                closed=closed,
                zero=kind == ZERO,
                flat=kind != SLOPED,
                saturated=kind == FLAT and levels_off,
                off=is_lower_tail and is_rectifier,
            )
        )
    return tuple(segments)


def _is_rectifier(kinds: list[int]) -> bool:
    """A rectifier is truly zero far below, or else is flat there and keeps rising far above."""
    return kinds[0] == ZERO or (kinds[0] == FLAT and kinds[-1] == SLOPED)
