"""The terms that several losses share: smooth-L1, and the distance between centres."""

from rotloss.formula import op
from rotloss.formula.elementary import tiny, total
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair


def smooth(x: Value, beta: Value) -> Value:
    """Compute smooth L1, or |x| if beta is 0.

    The value is computed from the derivative, which therefore costs nothing extra.
    """
    grad = op.clamp(x * (1 / op.maximum(beta, tiny(beta))), -1, 1)
    return op.with_grads(grad * (x - grad * (0.5 * beta)), [x], [grad])


def per_length(unit: Value, side: Value, anchor: Row | None, relative: bool) -> tuple[Value, Value]:
    """Return 1/ux and 1/uy for lengths that were multiplied by `unit`.

    Without an anchor, both are 1/`side`.
    """
    if not relative:
        return 1 / unit, 1 / unit
    if anchor is None:
        return 1 / side, 1 / side
    return 1 / op.maximum(anchor[2] * unit, tiny(unit)), 1 / op.maximum(anchor[3] * unit, tiny(unit))


def centre_terms(p: Pair, anchor: Row | None, beta: Value, relative: bool) -> Row:
    per_x, per_y = per_length(p.unit, op.sqrt(p.W * p.H), anchor, relative)
    return smooth(p.x * per_x, beta), smooth(p.y * per_y, beta)


def centre(p: Pair, anchor: Row | None, beta: Value, relative: bool = True) -> Value:
    return total(centre_terms(p, anchor, beta, relative))
