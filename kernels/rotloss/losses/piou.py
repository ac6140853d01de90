"""The Pixels-IoU loss."""

from torch import Tensor

from rotloss.arguments import Backend, Reduction, grid_size, positive
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import LOG2_E, log_ratio, out_of_axes, reciprocal, signed
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair
from rotloss.losses.grid import EMPTY, Placed, pixel_sums, place


def piou(pred: Row, target: Row, anchor: None, tsize: Value, k: Value) -> Value:
    pair = make_pair(pred, target)
    own, goal, zoom = place(pair, tsize)
    sharpness = k * LOG2_E
    # Twice the digits of the type, because the logarithm shows an overlap of faint pixels in full.
    cutoff = op.by_dtype(k, 48, 100)

    def mask(box: Placed, x: Value, y: Value, present: Value) -> Row:
        u, v = box.axes(x, y, sharpness, sharpness)
        powers = abs(u) - box.a * sharpness, abs(v) - box.b * sharpness
        eu, ev = (op.exp2(op.clamp(power, -cutoff, cutoff)) for power in powers)
        divisor = (1 + eu) * (1 + ev)
        return op.where(present & (divisor < 2.0 ** (cutoff - 1)), 1 / divisor, 0), u, v, eu, ev

    def terms(x: Value, y: Value, present: Value) -> Row:
        (P, u, v, eu, ev), (T, *_) = mask(own, x, y, present), mask(goal, x, y, present)
        # P·(1 − sigmoid) for each axis: the derivative of P along a half side, over k.
        along_a, along_b = P * (P * (eu + eu * ev)), P * (P * (ev + eu * ev))
        along_u, along_v = signed(along_a, u), signed(along_b, v)
        grads = (along_u, along_v, along_a, along_b, along_v * u - along_u * v)
        return P * T, P + T - P * T, *grads, *(grad * T for grad in grads)

    both, either, *sums = pixel_sums((own, goal), lambda box: box.reach(cutoff / sharpness), tsize, terms)
    either = either + EMPTY
    least = 1e-6 * either
    # −ln(both/either) moves by (ΔP − Δboth)/either − Δboth/both.
    u, v, a, b, turn = (
        (sums[i] - sums[i + 5]) / either - sums[i + 5] * reciprocal(both, 0) for i in range(5)
    )
    x, y = out_of_axes(u, v, own.cos, own.sin)
    grads = (x * zoom, y * zoom, 0.5 * a * zoom, 0.5 * b * zoom, turn / sharpness)
    kept = [op.where(both > least, grad, 0) for grad in grads]
    return op.with_grads(log_ratio(either, op.maximum(both, least)), pred, pair.gradient(kept, k))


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
    """−ln of Pixels-IoU (Chen et al. 2020) on a `tsize` × `tsize` grid; `k` is the edges' sharpness."""
    numbers = (grid_size(tsize), positive("k", k))
    return run_loss(piou, numbers, (), pred, target, None, weight, reduction, avg_factor, backend)
