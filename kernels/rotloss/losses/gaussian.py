"""What the Gaussian losses share.

They are worked out in the boxes' own axes, from differences of sides and of angles, as sums of
terms that are each small near a match. Covariance matrices would cancel to NaN at aspect 1000.
"""

from typing import Literal, NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import log1p, pick, reciprocal, root, saturate, small_cos_sin
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair, make_pair

Squash = Literal["log1p", "sqrt", "none"]
SQUASHES = ("log1p", "sqrt", "none")


def aligned(pred: Row, target: Row) -> tuple[Pair, Value, Value]:
    """The pair with its target rewritten to within 45° of the prediction, and cos and sin of what is left."""
    p = make_pair(pred, target)
    turn = p.turn()
    W, H = pick(turn.odd, (p.H, p.W), (p.W, p.H))
    return p._replace(W=W, H=H), *small_cos_sin(turn.rest)


def squares_gap(a: Value, b: Value) -> Value:
    """a² − b², without cancellation."""
    return (a - b) * (a + b)


def squash(distance: Value, fun: str, tau: Value) -> tuple[Value, Value]:
    """MMRotate's map from a distance to a loss, and its derivative."""
    distance = saturate(distance)
    if fun == "none":
        f, grad = distance, op.constant(1, distance.dtype)
    else:
        f = log1p(distance) if fun == "log1p" else root(distance)
        grad = 1 / (1 + distance) if fun == "log1p" else 0.5 * reciprocal(f, 0)
    per_sum = 1 / (tau + f)
    return op.where(tau >= 1, (tau - 1 + f) * per_sum, f), op.where(tau >= 1, grad * per_sum * per_sum, grad)


class SumOfCovariances(NamedTuple):
    """det(Σp + Σt) for Σ = R diag(w², h²) Rᵀ, and the derivatives of ½ ln(det / (w·h))."""

    det: Value
    log_w: Value  # along ln w, times 2·det
    log_h: Value
    theta: Value  # times det


def sum_of_covariances(p: Pair, cos: Value, sin: Value, blur: Value | float = 0.0) -> SumOfCovariances:
    """`blur` is added to every squared side."""
    w2, h2, W2, H2 = (side * side + blur for side in (p.w, p.h, p.W, p.H))
    cos2, sin2 = cos * cos, sin * sin
    return SumOfCovariances(
        cos2 * (w2 + W2) * (h2 + H2) + sin2 * (w2 + H2) * (h2 + W2),
        cos2 * squares_gap(p.w, p.W) * (h2 + H2) + sin2 * squares_gap(p.w, p.H) * (h2 + W2),
        cos2 * squares_gap(p.h, p.H) * (w2 + W2) + sin2 * squares_gap(p.h, p.W) * (w2 + H2),
        cos * sin * squares_gap(p.w, p.h) * squares_gap(p.W, p.H),
    )
