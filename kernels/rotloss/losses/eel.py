"""The Elliptic Energy Loss.

With masks C (prediction) and T (target), D = 1 − C, and U = g − T for any number g, Eq. 6 is

    E = Σ C²(m − U)² + Σ D²(T − c2)²,    m = g − c1.

Multiplied out, it and ∂E/∂C need only sums that are free of c1 and c2, so one pass over the grid
is enough. With a guess at c1 for g, the sums stay as small as E, so that little cancels.
"""

from torch import Tensor

from rotloss.arguments import Backend, Reduction, grid_size, number, positive
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import LOG2_E, out_of_axes, square, total
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair
from rotloss.losses.grid import EMPTY, Placed, pixel_sums, place
from rotloss.losses.terms import centre


def eel(pred: Row, target: Row, anchor: Row | None, tsize: Value, k: Value, lam: Value, beta: Value) -> Value:
    pair = make_pair(pred, target)
    own, goal, zoom = place(pair, tsize)
    sharpness = k * LOG2_E  # a mask is 1 / (1 + 2^(sharpness·(f − 1)))
    gain = op.sqrt(sharpness)
    cutoff = op.by_dtype(k, 24, 53)  # past it, a mask is below the rounding of 1

    guess = op.minimum(pair.W * pair.H / (pair.w * pair.h), 1)

    def reach(box: Placed) -> Row:
        grow = 1 + cutoff / sharpness
        a2, b2, cos2 = square(box.a) * grow, square(box.b) * grow, square(box.cos)
        return op.sqrt(a2 * cos2 + b2 * square(box.sin)), op.sqrt(a2 * square(box.sin) + b2 * cos2)

    def mask(box: Placed, x: Value, y: Value, present: Value) -> Row:
        p, q = box.axes(x, y, gain / box.a, gain / box.b)
        power = op.maximum(p * p + (q * q - sharpness), -64)
        return op.where(present & (power < cutoff), 1 / (1 + op.exp2(power)), 0), p, q

    def terms(x: Value, y: Value, present: Value) -> Row:
        (C, p, q), (T, _, _) = mask(own, x, y, present), mask(goal, x, y, present)
        U = guess - T
        CU, DT, CD = C * U, T - C * T, C - C * C
        for_value = (C, CU, DT, CD, C * CU, C * DT, CU * CU + DT * DT)
        # ∂C/∂f is −k·CD, and each derivative of f is a multiple of one of p, q, p², q² and pq.
        moments = (CD * p, CD * q, CD * p * p, CD * q * q, CD * p * q)
        parts = (CU * U - DT * T, CU, DT, C)  # with 1, what ∂E/∂C is made of
        return *for_value, *moments, *(part * moment for part in parts for moment in moments)

    C, CU, DT, CD, CCU, CDT, squares, *sums = pixel_sums((own, goal), reach, tsize, terms)
    D = tsize * tsize - C
    CC, DD, DDT = C - CD, D - CD, DT - CDT
    per_inside, per_outside = 1 / (C + EMPTY), 1 / (D + EMPTY)
    m, c2 = (CU + guess * EMPTY) * per_inside, DT * per_outside
    energy = squares + m * (m * CC - 2 * CCU) + c2 * (c2 * DD - 2 * DDT)

    # ∂E/∂C = 2C(m − U)² − 2D(T − c2)² + via_c1·(T − c1) + via_c2·(c2 − T), where T = gC − CU + DT.
    via_c1, via_c2 = 2 * (CCU - m * CC) * per_inside, 2 * (c2 * DD - DDT) * per_outside
    via = via_c1 - via_c2
    of_one = via_c1 * (m - guess) + c2 * (via_c2 - 2 * c2)
    coefficients = (of_one, 2, -4 * m - via, 4 * c2 + via, 2 * (m * m + c2 * c2) + via * guess)
    p, q, pp, qq, pq = (total([sums[5 * i + j] * c for i, c in enumerate(coefficients)]) for j in range(5))

    factor = lam * (2 / LOG2_E)
    x, y = out_of_axes(p / own.a, q / own.b, own.cos, own.sin)
    offset, offset_x, offset_y = centre(pair, anchor, beta)
    x, y = x * (factor * gain * zoom) + 0.5 * offset_x, y * (factor * gain * zoom) + 0.5 * offset_y
    theta = factor * pq * (own.a / own.b - own.b / own.a)
    grads = pair.gradient((x, y, factor * pp / pair.w, factor * qq / pair.h, theta))
    return op.with_grads(0.5 * offset + lam * energy, pred, grads)


def eel_loss(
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
    lam: float = 1e-3,
    beta: float = 1 / 9,
) -> Tensor:
    """The Elliptic Energy Loss (Zhang, Luo, Meng and Wu): ½·centre + lam·energy.

    The energy is summed over a `tsize` × `tsize` grid, so it grows as tsize² and `lam` belongs to
    a `tsize`. `k` is the sharpness of the ellipses' edges.
    """
    numbers = (grid_size(tsize), positive("k", k), number("lam", lam), number("beta", beta))
    return run_loss(eel, numbers, (), pred, target, anchor, weight, reduction, avg_factor, backend)
