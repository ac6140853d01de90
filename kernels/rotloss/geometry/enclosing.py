"""The rectangle of least area around four points, as a formula.

It makes the same choices as `rotloss.rectangles`, which handles any number of points in PyTorch.
"""

from collections.abc import Sequence

from rotloss.formula import ieee, op
from rotloss.formula.elementary import into_axes, out_of_axes, pick, signed, total
from rotloss.formula.op import Row, Value
from rotloss.rectangles import HARMLESS, ROUNDING, SLOPE, TIE

_SORTING_NETWORK = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))


def _dot(p: Row, q: Row) -> Value:
    return ieee.dot(p[:2], q[:2])


def _cross(p: Row, q: Row) -> Value:
    """Return a cross product without fused multiply-adds, so that parallel vectors give exactly 0."""
    return ieee.multiply(p[0], q[1]) - ieee.multiply(p[1], q[0])


def _offsets(points: Sequence[Row], origin: Row) -> list[Row]:
    return [(point[0] - origin[0], point[1] - origin[1]) for point in points]


def _centroid(points: Sequence[Row]) -> Row:
    return [0.25 * total([point[axis] for point in points]) for axis in (0, 1)]


def _as_either_dtype_holds_them(points: Sequence[Row]) -> list[Row]:
    """Round to float32, so that both dtypes choose one edge, unless that would deform the shape."""
    dx, dy = zip(*_offsets(points, _centroid(points)), strict=True)
    xx, yy, xy = (0.25 * ieee.dot(p, q) for p, q in ((dx, dx), (dy, dy), (dx, dy)))
    thickness = op.sqrt((xx * yy - xy * xy) / (xx + yy))
    coarse = [[op.wide(op.cast(number, "float32")) for number in point] for point in points]
    errors = [abs(p[axis] - q[axis]) for p, q in zip(points, coarse, strict=True) for axis in (0, 1)]
    harmless = op.maximum(*errors) < HARMLESS * thickness
    return [pick(harmless, p, q) for p, q in zip(coarse, points, strict=True)]


def _pseudo_angle(start: Row, end: Row) -> Value:
    """Return a number from −2 to 2 that grows with the angle from one vector to the other."""
    cross, dot = _cross(start, end), _dot(start, end)
    size = abs(cross) + abs(dot)
    share = op.where(size > 0, abs(cross) / size, 0)
    return signed(op.where(dot < 0, 2 - share, share), cross)


def _first_best(candidates: Sequence[Row]) -> Row:
    """Return the candidate whose first number is largest, without that number."""
    best = candidates[0]
    for candidate in candidates[1:]:
        best = pick(best[0] < candidate[0], candidate, best)
    return best[1:]


def _best_edge(exact: Sequence[Row], coarse: Sequence[Row]) -> Row:
    """Return the exact (x, y) of both ends of the hull's edge along which the rectangle lies."""
    rows = [
        [x + ieee.multiply(y, ieee.like(SLOPE, y)), x, y, *p] for (x, y), p in zip(coarse, exact, strict=True)
    ]
    for i, j in _SORTING_NETWORK:
        swap = rows[j][0] < rows[i][0]
        rows[i], rows[j] = pick(swap, rows[j], rows[i]), pick(swap, rows[i], rows[j])
    points, ends = _offsets([row[1:3] for row in rows], rows[0][1:3]), [row[3:] for row in rows]
    centroid, areas, edges = _centroid(points), [], []
    for i, point in enumerate(points):
        # Seen from a corner of the hull, the next corner lies at the widest angle from the centroid.
        inward, *others = _offsets([centroid, *points[:i], *points[i + 1 :]], point)
        candidates = [
            (op.where(op.equal(d[0], 0) & op.equal(d[1], 0), -4, _pseudo_angle(inward, d)), *d, *end)
            for d, end in zip(others, ends[:i] + ends[i + 1 :], strict=True)
        ]
        edge = _first_best(candidates)
        along, across = ([product(edge, d) for d in others] for product in (_dot, _cross))
        w, h = (op.maximum(*numbers, 0) - op.minimum(*numbers, 0) for numbers in (along, across))
        areas.append(w / _dot(edge, edge) * h)
        edges.append((_dot(edge, edge), *ends[i], *edge[2:]))
    # All three edges of an acute triangle give one area. Of such edges take the longest, then the first.
    limit = op.minimum(*areas) * (1 + TIE)
    return _first_best(
        [(op.where(area <= limit, edge[0], -1), *edge[1:]) for area, edge in zip(areas, edges, strict=True)]
    )


def _set(value: Value, where: Value, to: Value | float) -> Value:
    """Change the value, and keep its gradient."""
    return op.with_grads(op.where(where, to, value), [value], [1])


def enclosing_rectangle(corners: Row) -> Row:
    """Return the (cx, cy, w, h, θ) in float64 around four (x, y) points, with an angle in [−π/4, π/4)."""
    points: Sequence[Row] = [(op.wide(corners[i]), op.wide(corners[i + 1])) for i in range(0, 8, 2)]
    coarse = points if corners[0].dtype == "float32" else _as_either_dtype_holds_them(points)
    x0, y0, x1, y1 = _best_edge(points, coarse)
    noise = ROUNDING * op.wide(op.maximum(*map(abs, corners)))
    dx, dy = (_set(d, abs(d) <= noise, 0) for d in (x1 - x0, y1 - y0))
    dx = _set(dx, op.equal(dx, 0) & op.equal(dy, 0), 1)

    # Quarter turns are exact, so an upright box gets an angle of exactly 0.
    dx, dy = pick((abs(dy) > abs(dx)) | op.equal(dy, dx), (dy, -dx), (dx, dy))
    length = signed(ieee.hypot(dx, dy), dx)
    cos, sin = dx / length, dy / length
    spans = zip(*(into_axes(x, y, cos, sin) for x, y in _offsets(points, (x0, y0))), strict=True)
    limits = [(ieee.extreme(span, largest=False), ieee.extreme(span, largest=True)) for span in spans]
    u, v = (0.5 * (high + low) for low, high in limits)
    w, h = (_set(high - low, high - low <= noise, 0) for low, high in limits)
    h = _set(h, abs(h - w) <= noise, w)  # Rounding must not pick a square's long side.
    x, y = out_of_axes(u, v, cos, sin)
    return x0 + x, y0 + y, w, h, ieee.atan2(sin, cos)
