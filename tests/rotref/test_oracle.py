"""The oracle, against clipping in rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import shapely

import rotref
from rotbench.boxes.families import FAMILIES, family
from rotbench.boxes.shapes import QUAD_FAMILIES, quad_family
from rotref.iou import clipped_iou
from tests.support import recorded


def exact_corners(box):
    """A rational point of the unit circle keeps the box a true rectangle."""
    x, y, w, h = (Fraction(number) for number in box[:4])
    t = Fraction(math.tan(box[4] / 2))
    cos, sin = (1 - t * t) / (1 + t * t), 2 * t / (1 + t * t)
    halves = [(abs(w) * i / 2, abs(h) * j / 2) for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in halves]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def area(polygon):
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(polygon)) / 2


def shared_area(polygon, convex):
    """Both run anticlockwise."""
    for (ax, ay), (bx, by) in edges(convex):
        kept = []
        for p, q in edges(polygon):
            side_p, side_q = ((bx - ax) * (y - ay) - (by - ay) * (x - ax) for x, y in (p, q))
            if side_p >= 0:
                kept.append(p)
            if side_p * side_q < 0:
                t = side_p / (side_p - side_q)
                kept.append((p[0] + t * (q[0] - p[0]), p[1] + t * (q[1] - p[1])))
        polygon = kept
    return area(polygon)


def exact_iou(a, b):
    first, second = exact_corners(a), exact_corners(b)
    if not area(first) or not area(second):
        return 0.0
    shared = shared_area(first, second)
    return float(shared / (area(first) + area(second) - shared))


def exact_outline(quad):
    shape = shapely.Polygon(quad.reshape(4, 2))
    ring = shapely.get_coordinates(shape if shape.is_valid else shape.convex_hull)[:-1]
    corners = [(Fraction(x), Fraction(y)) for x, y in ring]
    return corners if area(corners) >= 0 else corners[::-1]


def exact_quad_ratios(a, b):
    """IoU and IoF. The second is a fan of triangles, of which a dent's counts negatively."""
    first, second = exact_outline(a), exact_outline(b)
    fan = [[second[0], *second[i : i + 2]] for i in range(1, len(second) - 1)]
    shared = sum(
        shared_area(first, t) if area(t) > 0 else -shared_area(first, t[::-1]) for t in fan if area(t)
    )
    return [float(shared and shared / whole) for whole in (area(first) + area(second) - shared, area(first))]


@pytest.mark.parametrize("kind", QUAD_FAMILIES)
def test_oracle_and_reference_on_quadrilaterals(kind):
    pred, target = quad_family(kind, 40)
    expected = np.transpose([exact_quad_ratios(a, b) for a, b in zip(pred, target, strict=True)])
    for function in (rotref.skew_iou, clipped_iou):
        np.testing.assert_allclose(function(pred, target), expected[0], atol=1e-9, rtol=0)
        np.testing.assert_allclose(function(pred, target, "iof"), expected[1], atol=1e-8, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_oracle_matches_rational_arithmetic(kind):
    pred, target = family(kind, 40)
    expected = [exact_iou(a, b) for a, b in zip(pred, target, strict=True)]
    np.testing.assert_allclose(rotref.skew_iou(pred, target), expected, atol=1e-10, rtol=0)


def test_oracle_on_slivers():
    pred, target = family("thin", 40, most_aspect=1e7)
    expected = [exact_iou(a, b) for a, b in zip(pred, target, strict=True)]
    np.testing.assert_allclose(rotref.skew_iou(pred, target), expected, atol=1e-8, rtol=0)


def test_oracle_never_loses_a_collinear_overlap():
    target = family("ordinary", 20_000).target
    np.testing.assert_allclose(rotref.skew_iou(target * [1, 1, 0.5, 1, 1], target), 0.5, atol=1e-10, rtol=0)


def test_oracle_on_hard_pairs():
    pred, target, iou = ([pair[key] for pair in recorded("hard_pairs")] for key in ("pred", "target", "iou"))
    np.testing.assert_allclose(rotref.skew_iou(pred, target), iou, atol=1e-10, rtol=0)


def test_oracle_shapes_and_nan():
    box = [0, 0, 2, 2, 0]
    assert rotref.skew_iou(box, [1, 0, 2, 2, 0]) == pytest.approx(1 / 3)
    assert np.isnan(rotref.skew_iou(box, [math.inf, 0, 2, 2, 0]))
    assert rotref.pairwise_skew_iou(np.ones((3, 5)), np.ones((0, 5))).shape == (3, 0)
