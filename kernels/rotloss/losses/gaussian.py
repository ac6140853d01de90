"""The parts that the Gaussian losses share.

They are computed in the boxes' own axes, from differences of sides and of angles, as sums of terms that are
each small near a match. With covariance matrices, cancellation would give NaN at an aspect ratio of 1000.
"""

from typing import Literal

from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, into_axes, log1p, out_of_axes, root, saturate, square
from rotloss.formula.op import Number, Value
from rotloss.formula.pair import Pair

Squash = Literal["log1p", "sqrt", "none"]
SQUASHES = ("log1p", "sqrt", "none")


def compress(distance: Value, fun: str) -> Value:
    distance = saturate(distance)
    return distance if fun == "none" else log1p(distance) if fun == "log1p" else root(distance)


def bounded(f: Value, tau: Value) -> Value:
    """Compute 1 − 1/(tau + f) without cancellation."""
    return (tau - 1 + f) * (1 / (tau + f))


def squash(distance: Value, fun: str, tau: Value) -> Value:
    """Turn a distance into a loss, as MMRotate does."""
    f = compress(distance, fun)
    return op.where(tau >= 1, bounded(f, op.maximum(tau, 1)), f)


def _squares_gap(a: Value, b: Value) -> Value:
    """Compute a² − b² without cancellation."""
    return op.with_grads((a - b) * (a + b), [square(a), square(b)], [1, -1])


def bhattacharyya(p: Pair, cos: Value, sin: Value, divisor: float, blur: Number = 0.0) -> Value:
    """Compute dᵀS⁻¹d/8 + ½ ln(det S / √(det Σp det Σt)), where S = (Σp + Σt)/2.

    A box's covariance Σ is R diag(w² + blur, h² + blur) Rᵀ / divisor.
    """
    w2, h2, W2, H2 = (square(side) + blur for side in (p.w, p.h, p.W, p.H))
    # det(Σp + Σt) is parallel + turned.
    parallel, turned = (w2 + W2) * (h2 + H2), square(sin) * _squares_gap(p.w, p.h) * _squares_gap(p.W, p.H)
    u, v = into_axes(p.x, p.y, *cos_sin(p.pred[4]))
    U, V = out_of_axes(u, v, cos, sin)
    offset = (h2 * square(u) + w2 * square(v) + H2 * square(U) + W2 * square(V)) / (parallel + turned)
    # The square of the logarithm's argument is (1 + a)(1 + b)(1 + c)², and each of the three is 0 at a match.
    a, b = square(_squares_gap(p.w, p.W)) / (4 * W2 * w2), square(_squares_gap(p.h, p.H)) / (4 * H2 * h2)
    c, sides = turned / parallel, a + b + a * b
    return divisor / 4 * offset + 0.25 * log1p(sides + c * (2 + c) * (1 + sides))
