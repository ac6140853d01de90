"""The marginalised GIoU: the GIoU of two boxes' projections, averaged over the normals of their sides."""

from torch import Tensor

from rotloss.arguments import Backend, Reduction
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, into_axes, out_of_axes, reciprocal, tiny, total
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.corners import make_corners


def _interval_loss(offset: Value, a: Value, b: Value) -> Value:
    """Compute (1 − GIoU)/2 for intervals of lengths a and b whose centres are `offset` apart."""
    unshared = op.maximum(abs(a - b), 2 * abs(offset))  # the hull's length less the overlap's
    return unshared * reciprocal(unshared + a + b, tiny(a))


def _of_boxes(pred: Row, target: Row) -> Row:
    p, cos, sin = aligned(pred, target)
    u, v = into_axes(p.x, p.y, *cos_sin(pred[4]))
    U, V = out_of_axes(u, v, cos, sin)
    return [
        _interval_loss(u, p.w, p.W * cos + p.H * abs(sin)),
        _interval_loss(v, p.h, p.H * cos + p.W * abs(sin)),
        _interval_loss(U, p.W, p.w * cos + p.h * abs(sin)),
        _interval_loss(V, p.H, p.h * cos + p.w * abs(sin)),
    ]


def _of_corners(pred: Row, target: Row) -> Row:
    """Return the loss along each of four normals, which belong to the two edges at each first corner."""
    quads = make_corners(pred, target)[:2]

    def along(dx: Value, dy: Value) -> Value:
        shadows = [
            [op.rounded(y * dx) - op.rounded(x * dy) for x, y in zip(q[::2], q[1::2], strict=True)]
            for q in quads
        ]
        (low, high), (Low, High) = ((op.minimum(*shadow), op.maximum(*shadow)) for shadow in shadows)
        return _interval_loss(0.5 * ((low - Low) + (high - High)), high - low, High - Low)

    return [along(quad[i] - quad[0], quad[i + 1] - quad[1]) for quad in quads for i in (2, 6)]


def mgiou(pred: Row, target: Row, anchor: None) -> Value:
    return 0.25 * total((_of_boxes if len(pred) == len(target) == 5 else _of_corners)(pred, target))


def mgiou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Compute the marginalised GIoU loss (Le et al., 2025).

    Both boxes are projected onto the normals of their sides, which gives four pairs of intervals. The loss
    is `(1 − the mean GIoU of those pairs)/2`, and lies between 0 and 1.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians, or corners of shape
            (..., 8) or (..., 4, 2).
        target: Target boxes or corners, whose leading axes equal those of `pred` or broadcast to them.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.mgiou_loss(pred, target)
        tensor(0.1285)
    """
    return run_loss(mgiou, (), (), pred, target, None, weight, reduction, avg_factor, backend, (5, 8))
