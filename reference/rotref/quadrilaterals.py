"""The overlap of two quadrilaterals, as a sum over triangles that are clipped by Sutherland-Hodgman.

Each corner makes a triangle with its two neighbours. Together the four cover the hull twice. With the
triangle of a dent counted negatively, they cover a dented quadrilateral twice.
Vertices lie on the first axis.
"""

from rotref.common import Array, Namespace, constant, rolled
from rotref.corners import ordered_corners


def _area(xs: Array, ys: Array, xp: Namespace) -> Array:
    """Return a polygon's signed area, which is positive if it runs anticlockwise."""
    xs, ys = xs - xs[0], ys - ys[0]
    return (xs * rolled(ys, -1, xp) - ys * rolled(xs, -1, xp)).sum(0) / 2


def _triangles(
    box: tuple[Array, ...], origin: tuple[Array, ...], xp: Namespace
) -> tuple[Array, Array, Array]:
    """Return the x and y of the triangles, as (3, 4, ...), and the factor on each one's signed area."""
    if len(box) == 5:
        xs, ys = ordered_corners(box[0] - origin[0], box[1] - origin[1], abs(box[2]), abs(box[3]), box[4], xp)
        own_xs, own_ys = xs, ys
    else:
        own_xs, own_ys = xp.stack(box[0::2]), xp.stack(box[1::2])
        xs, ys = own_xs - origin[0], own_ys - origin[1]

    def with_neighbours(corners: Array) -> Array:
        return xp.stack([rolled(corners, 1, xp), corners, rolled(corners, -1, xp)])

    sizes = constant(_area(with_neighbours(own_xs), with_neighbours(own_ys), xp))
    turns = xp.sign(sizes)
    # Three turns one way, with the fourth any way, make a ring that does not cross itself.
    simple = ((turns > 0).sum(0) >= 3) | ((turns < 0).sum(0) >= 3)
    # Either two opposite triangles then cover it once. One with no area would lose its gradient as a clipper.
    even = abs(sizes[0] * sizes[2]) >= abs(sizes[1] * sizes[3])
    chosen = xp.where(xp.stack([even, ~even, even, ~even]), xp.sign(turns.sum(0)), 0.0)
    return with_neighbours(xs), with_neighbours(ys), xp.where(simple, chosen, turns / 2)


def _clipped(xs: Array, ys: Array, edge_xs: Array, edge_ys: Array, sense: Array, xp: Namespace) -> Array:
    """Return the part of a polygon to the left of an edge, or to its right if `sense` is −1.

    A vertex that is cut off moves onto the edge, where it adds no area. The number of vertices therefore
    always doubles.
    """
    (x0, x1), (y0, y1) = edge_xs, edge_ys
    side = sense * ((x1 - x0) * (ys - y0) - (y1 - y0) * (xs - x0))
    following = rolled(side, -1, xp)
    crosses = (side > 0) != (following > 0)
    t = side / xp.where(crosses, side - following, 1.0)

    def doubled(points: Array, middle: Array) -> Array:
        kept = xp.where(side > 0, points, middle)
        crossing = xp.where(crosses, points + t * (rolled(points, -1, xp) - points), kept)
        return xp.stack([kept, crossing], 1).reshape((2 * kept.shape[0], *kept.shape[1:]))

    return doubled(xs, (x0 + x1) / 2), doubled(ys, (y0 + y1) / 2)


def areas(a: tuple[Array, ...], b: tuple[Array, ...], xp: Namespace) -> tuple[Array, Array, Array]:
    """Return the areas of the overlap, of a and of b.

    Each shape is given as eight columns, or as a rectangle's five.
    """
    origin = constant(b[0]), constant(b[1])
    (xs, ys, factors), (Xs, Ys, Factors) = _triangles(a, origin, xp), _triangles(b, origin, xp)
    own, other = (factors * _area(xs, ys, xp)).sum(0), (Factors * _area(Xs, Ys, xp)).sum(0)
    sense = xp.sign(constant(_area(Xs, Ys, xp)))
    xs, ys = xs[:, :, None], ys[:, :, None]  # each of a's triangles against each of b's
    for i, j in ((0, 1), (1, 2), (2, 0)):
        xs, ys = _clipped(xs, ys, (Xs[i], Xs[j]), (Ys[i], Ys[j]), sense, xp)
    return (factors[:, None] * (Factors * sense) * _area(xs, ys, xp)).sum(0).sum(0), own, other
