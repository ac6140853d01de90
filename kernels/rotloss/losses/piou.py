"""The Pixels-IoU loss."""

from functools import partial

from torch import Tensor

from rotloss.arguments import Backend, Reduction, grid_size, positive
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import LOG2_E, into_axes, log_ratio, out_of_axes, reciprocal, signed
from rotloss.formula.kernel import gradient_to_pred_only
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair
from rotloss.losses.grid import EMPTY, GridRow, Interval, Placed, grid_sums, place


def _chord(box: Placed, y: Value) -> Interval:
    """Return the interval of a row of pixels that lies inside the box."""
    per_cos, per_sin = (1 / signed(op.maximum(abs(x), 1e-12), x) for x in (box.cos, box.sin))
    dy = y - box.y
    strips = (
        (dy * -(box.sin * per_cos), box.a * abs(per_cos)),
        (dy * (box.cos * per_sin), box.b * abs(per_sin)),
    )
    low = op.maximum(*(middle - half for middle, half in strips))
    high = op.minimum(*(middle + half for middle, half in strips))
    return box.x + 0.5 * (low + high), 0.5 * (high - low)


@gradient_to_pred_only
def piou(pred: Row, target: Row, anchor: None, tsize: Value, k: Value) -> Value:
    pair = make_pair(pred, target)
    own, goal, zoom = place(pair, tsize)
    sharpness = k * LOG2_E
    # Twice the digits of the type, because the logarithm shows an overlap of faint pixels in full.
    cutoff = op.by_dtype(k, 48, 100)

    grown = [box._replace(a=box.a + cutoff / sharpness, b=box.b + cutoff / sharpness) for box in (own, goal)]

    def mask(box: Placed, y: Value, left: Value, i: Value, present: Value) -> Row:
        cos, sin = box.cos * sharpness, box.sin * sharpness
        u, v = into_axes(left - box.x, y - box.y, cos, sin)
        u, v = u + i * cos, v - i * sin
        powers = abs(u) - box.a * sharpness, abs(v) - box.b * sharpness
        eu, ev = (op.exp2(op.clamp(power, -cutoff, cutoff)) for power in powers)
        divisor = (1 + eu) * (1 + ev)
        return op.where(present & (divisor < 2.0 ** (cutoff - 1)), 1 / divisor, 0), u, v, eu, ev

    def sample(*at: Value) -> Row:
        return mask(goal, *at)[0], *mask(own, *at)

    def terms(T: Value, P: Value, u: Value, v: Value, eu: Value, ev: Value) -> Row:
        # P·(1 − sigmoid) for each axis: the derivative of P along a half side, over k.
        along_a, along_b = P * (P * (eu + eu * ev)), P * (P * (ev + eu * ev))
        along_u, along_v = signed(along_a, u), signed(along_b, v)
        grads = (along_u, along_v, along_a, along_b, along_v * u - along_u * v)
        return P * T, P + T - P * T, *grads, *(grad * T for grad in grads)

    def along(row: GridRow) -> Row:
        return row.sums([_chord(box, row.y) for box in grown], partial(sample, row.y), terms)

    both, either, *sums = grid_sums([(box.y, box.reach()[1]) for box in grown], tsize, along)
    either = either + EMPTY
    least = 1e-6 * either
    # −ln(both/either) moves by (ΔP − Δboth)/either − Δboth/both.
    u, v, a, b, turn = (
        (sums[i] - sums[i + 5]) / either - sums[i + 5] * reciprocal(both, 0) for i in range(5)
    )
    x, y = out_of_axes(u, v, own.cos, own.sin)
    grads = (x * zoom, y * zoom, 0.5 * a * zoom, 0.5 * b * zoom, turn / sharpness)
    value = log_ratio(either, op.maximum(both, least))
    inputs = (pair.x, pair.y, pair.w, pair.h, pred[4])
    return op.with_grads(value, inputs, [op.where(both > least, k * grad, 0) for grad in grads])


def piou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    tsize: int = 50,
    k: float = 10.0,
) -> Tensor:
    """Compute the Pixels-IoU loss (Chen et al., 2020).

    Both boxes are drawn as soft rectangular masks `P` and `T` on a grid of `tsize` × `tsize` pixels. The
    loss is `−ln max(ΣPT / Σ(P + T − PT), 1e-6)`. Only `pred` can get a gradient.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        tsize: Side of the grid in pixels, from 8 to 512.
        k: Sharpness of the masks' edges, per pixel of the grid.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.piou_loss(pred, target)
        tensor(0.4657)
    """
    numbers = (grid_size(tsize), positive("k", k))
    return run_loss(piou, numbers, (), pred, target, None, weight, reduction, avg_factor, backend)
