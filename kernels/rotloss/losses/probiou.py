"""The ProbIoU loss: the Hellinger distance between two boxes' Gaussians."""

from torch import Tensor

from rotloss.arguments import Backend, Reduction, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import one_minus_exp, root, square
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.gaussian import bhattacharyya


def probiou(pred: Row, target: Row, anchor: None, floor: Value) -> Value:
    p, cos, sin = aligned(pred, target)
    # The floor is a length too. Where it dwarfs the boxes, it sets the unit.
    margin = op.sqrt(12 * floor) * p.unit
    shrink = op.where(margin > 1, 1 / margin, 1)
    p = p._replace(**{name: getattr(p, name) * shrink for name in ("x", "y", "w", "h", "W", "H", "unit")})
    return root(one_minus_exp(bhattacharyya(p, cos, sin, 12, square(margin * shrink))))


def probiou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    floor: float = 0.0,
) -> Tensor:
    """1 − ProbIoU (Llerena et al. 2021). `floor` is added to both variances; Ultralytics trains with 0.01."""
    numbers = (number("floor", floor),)
    return run_loss(probiou, numbers, (), pred, target, None, weight, reduction, avg_factor, backend)
