"""Find which components of a gradient are wrong, and whether each is off by a constant factor."""

import numpy as np
from numpy.typing import NDArray

_NAMES = {
    5: ("cx", "cy", "w", "h", "θ"),
    7: ("cx", "cy", "cz", "w", "h", "depth", "θ"),
    8: ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
}


def _factor(got: NDArray, expected: NDArray) -> float | None:
    """Return the ratio that nine pairs in ten share, if there is one."""
    if len(got) < 3:
        return None
    ratios = got / expected
    factor = float(np.median(ratios))
    return factor if np.mean(abs(ratios - factor) <= 0.02 * abs(factor - 1)) >= 0.9 else None


def wrong_components(got: NDArray, expected: NDArray) -> dict[str, float | None]:
    """Return each wrong component with its constant factor, or None if it has none.

    The arguments are the gradients of the failing pairs, without units.
    """
    usable = np.isfinite(got).all(1) & np.isfinite(expected).all(1)
    got, expected = got[usable], expected[usable]
    if not len(got):
        return {}
    error, size = abs(got - expected), abs(expected)
    # Rounding is small beside the component itself, or beside the pair's largest error.
    wrong = (error > 1e-4 * size) & (error > 0.01 * error.max(1, keepdims=True))
    measurable = size > 1e-3 * size.max(1, keepdims=True)
    return {
        name: _factor(got[measurable[:, i], i], expected[measurable[:, i], i])
        for i, name in enumerate(_NAMES[got.shape[1]])
        if wrong[:, i].mean() >= 0.1
    }
