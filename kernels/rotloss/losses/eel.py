"""The Elliptic Energy Loss, with value and gradient from one pass over the grid.

docs/explanation/eel-gradient.md derives the sums, in the letters that are used here.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rotloss.arguments import Backend, Reduction, grid_size, number, positive
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import LOG2_E, into_axes, out_of_axes, square, total
from rotloss.formula.kernel import gradient_to_pred_only
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair
from rotloss.losses.grid import EMPTY, GridRow, Interval, Placed, grid_sums, place
from rotloss.losses.terms import centre

_FAR = 1e15  # pixels; beyond any mask


class _Ellipse(NamedTuple):
    """An ellipse, with coordinates s and t in which it is a circle and t is constant along a row."""

    box: Placed
    height: Value  # from the centre to the top
    shear: Value  # how far the middle of a chord moves from one row to the next
    per_x: Value
    per_y: Value

    def middle(self, y: Value) -> Value:
        return self.box.x + self.shear * (y - self.box.y)

    def s(self, left: Value, i: Value, y: Value) -> Value:
        return i * self.per_x + (left - self.middle(y)) * self.per_x

    def t(self, y: Value) -> Value:
        return (y - self.box.y) * self.per_y

    def chord(self, y: Value, radius2: Value) -> Interval:
        room = radius2 - square(self.t(y))
        return self.middle(y), op.where(room < 0, -_FAR, op.sqrt(room) * (1 / self.per_x))


def _ellipse(box: Placed, radius: Value) -> _Ellipse:
    height2 = square(box.a * box.sin) + square(box.b * box.cos)
    height = op.sqrt(height2)
    shear = box.cos * box.sin * ((box.a - box.b) * (box.a + box.b)) / height2
    return _Ellipse(box, height, shear, radius * height / (box.a * box.b), radius / height)


def _sums(ellipses: Sequence[_Ellipse], tsize: Value, sharpness: Value, guess: Value) -> Row:
    """Return seven sums for the value, and then five parts times each moment: s, t, s², t² and st."""
    cutoff = op.by_dtype(tsize, 24, 53)  # past that power, a mask is below the rounding of 1

    def terms(C: Value, T: Value, s: Value) -> Row:
        U = guess - T
        CU, DT, CD = C * U, T - C * T, C - C * C
        for_value = (CU * CU, DT * DT, C, CU, DT, C * CU, C * DT)
        moments = (CD, CD * s, CD * s * s)
        parts = (CU * U - DT * T, CU, DT, C)  # with 1, what ∂E/∂C is made of
        return *for_value, *moments, *(part * moment for part in parts for moment in moments)

    def along(row: GridRow) -> Row:
        def sample(left: Value, i: Value, present: Value) -> Row:
            across = [e.s(left, op.where(present, i, _FAR), row.y) for e in ellipses]
            powers = (s * s + (square(e.t(row.y)) - sharpness) for s, e in zip(across, ellipses, strict=True))
            return *map(op.soft_step, powers), across[0]

        chords = [e.chord(row.y, sharpness + cutoff) for e in ellipses]
        sums, t = row.sums(chords, sample, terms), ellipses[0].t(row.y)
        by_part = zip(sums[7::3], sums[8::3], sums[9::3], strict=True)
        moments = [x for one, s, ss in by_part for x in (s, one * t, ss, one * (t * t), s * t)]
        return sums[0] + sums[1], *sums[2:8], *moments

    grown = op.sqrt(1 + cutoff / sharpness)
    return grid_sums([(e.box.y, e.height * grown) for e in ellipses], tsize, along)


@gradient_to_pred_only
def eel(pred: Row, target: Row, anchor: Row | None, tsize: Value, k: Value, lam: Value, beta: Value) -> Value:
    pair = make_pair(pred, target)
    own, goal, zoom = place(pair, tsize)
    sharpness = k * LOG2_E  # a mask is 1 / (1 + 2^(s² + t² − sharpness))
    gain = op.sqrt(sharpness)
    ellipse, guess = _ellipse(own, gain), op.minimum(pair.W * pair.H / (pair.w * pair.h), 1)
    squares, C, CU, DT, CCU, CDT, CD, *sums = _sums((ellipse, _ellipse(goal, gain)), tsize, sharpness, guess)

    D = tsize * tsize - C
    CC, DD, DDT = C - CD, D - CD, DT - CDT
    per_inside, per_outside = 1 / (C + EMPTY), 1 / (D + EMPTY)
    m, c2 = (CU + guess * EMPTY) * per_inside, DT * per_outside
    energy = squares + m * (m * CC - 2 * CCU) + c2 * (c2 * DD - 2 * DDT)

    # ∂E/∂C = 2C(m − U)² − 2D(T − c2)² + v1·(T − c1) + v2·(c2 − T), where T = gC − CU + DT.
    v1, v2 = 2 * (CCU - m * CC) * per_inside, 2 * (c2 * DD - DDT) * per_outside
    v = v1 - v2
    of_one = v1 * (m - guess) + c2 * (v2 - 2 * c2)
    coefficients = (of_one, 2, -4 * m - v, 4 * c2 + v, 2 * (m * m + c2 * c2) + v * guess)
    s, t, ss, tt, st = (total([sums[5 * i + j] * c for i, c in enumerate(coefficients)]) for j in range(5))

    # (p, q), along the box's own sides, is (s, t) turned by a fixed angle.
    cos, sin = own.b * own.cos / ellipse.height, own.a * own.sin / ellipse.height
    p, q = into_axes(s, t, cos, sin)
    (ps, qs), (pt, qt) = into_axes(ss, st, cos, sin), into_axes(st, tt, cos, sin)
    (pp, pq), (_, qq) = into_axes(ps, pt, cos, sin), into_axes(qs, qt, cos, sin)
    x, y = out_of_axes(p / own.a, q / own.b, own.cos, own.sin)
    grads = (
        x * (gain * zoom),
        y * (gain * zoom),
        pp / pair.w,
        qq / pair.h,
        pq * (own.a / own.b - own.b / own.a),
    )
    inputs = (pair.x, pair.y, pair.w, pair.h, pred[4])
    energy = op.with_backward(energy, inputs, lambda upstream: [upstream * (2 / LOG2_E) * g for g in grads])
    return 0.5 * centre(pair, anchor, beta) + lam * energy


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
    """Compute the Elliptic Energy Loss (Zhang, Luo, Meng and Wu).

    Both boxes are drawn as soft elliptical masks on a grid of `tsize` × `tsize` pixels. The energy `E`
    measures how much the target's mask varies inside the prediction's mask and outside it. The loss is
    `½ centre + lam E`, where `centre` is the smooth L1 error of the centre. Only `pred` can get a gradient.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        tsize: Side of the grid in pixels, from 8 to 512.
        k: Sharpness of the masks' edges.
        lam: Weight of the energy. The energy grows with `tsize²`, so change the two together.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.eel_loss(pred, target)
        tensor(0.1428)
    """
    numbers = (grid_size(tsize), positive("k", k), number("lam", lam), number("beta", beta))
    return run_loss(eel, numbers, (), pred, target, anchor, weight, reduction, avg_factor, backend)
