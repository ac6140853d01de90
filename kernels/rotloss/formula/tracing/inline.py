"""A call to a built-in loss from inside a fused function, whose kernel it joins."""

from collections.abc import Sequence
from typing import Any

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite, saturate
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Formula, moves_pred_only
from rotloss.formula.op import Row, Value


def inlined(formula: Formula, options: tuple[Any, ...], boxes: Sequence[Row], numbers: Row) -> Value:
    """Return what the loss's own kernel would for pred, target and any anchor, with the same gradients."""
    pred, target, *anchors = own = [[op.detach(number) for number in box] for box in boxes]
    value = formula(pred, target, anchors[0] if anchors else None, *numbers, *options)
    nan = nan_if_nonfinite([number for box in own for number in box])
    for anchor in anchors:
        nan = op.where((anchor[2] > 0) & (anchor[3] > 0), nan, float("nan"))
    count = 1 if moves_pred_only(formula) else len(boxes)
    outer, inner = ([number for box in rows[:count] for number in box] for rows in (boxes, own))
    return op.with_backward(
        saturate(value) + nan, outer, lambda g: [g * (saturate(x) + nan) for x in gradient(value, inner)]
    )
