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
    """Compute the ProbIoU loss (Llerena et al., 2021), which Ultralytics uses for rotated boxes.

    Each box is a Gaussian with variances `w²/12` and `h²/12`. The loss is their Hellinger distance
    `√(1 − e^(−B))`, where `B` is the Bhattacharyya distance.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        floor: Constant that is added to both variances, in squared pixels. Ultralytics trains with 0.01.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.probiou_loss(pred, target)
        tensor(0.2603)
    """
    numbers = (number("floor", floor),)
    return run_loss(probiou, numbers, (), pred, target, None, weight, reduction, avg_factor, backend)
