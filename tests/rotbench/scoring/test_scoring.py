import itertools

import numpy as np
import pytest
import shapely

from rotbench.boxes.families import family
from rotbench.boxes.shapes import QUAD_FAMILIES, quad_family
from rotbench.errors import InputError
from rotbench.scoring import THRESHOLDS, Detections, Labels, candidates, matching, score
from rotbench.scoring.tiles import without_duplicates
from rotref import skew_iou
from rotref.corners import box_corners


def square(x, width=10):
    return [x, 0, x + width, 0, x + width, 10, x, 10]


def one_class(found, true, difficult=None, form="11-point"):
    """The detections are given by falling score."""
    n, m = len(found), len(true)
    return score(
        Detections([0] * n, [0] * n, found, -np.arange(n)), Labels([0] * m, [0] * m, true, difficult), form
    )


def plain_ap(detections, labels, name, threshold, form):
    """The rules as a loop over every pair, and the whole curve."""

    def polygon(quad):
        shape = shapely.Polygon(quad.reshape(4, 2))
        return shape if shape.is_valid else shape.convex_hull

    true, taken, outcomes = np.array([polygon(quad) for quad in labels.boxes]), set(), []
    order = np.lexsort((*detections.boxes.T[::-1], -detections.scores))
    for i in order[detections.classes[order] == name]:
        found = polygon(detections.boxes[i])
        rivals = np.flatnonzero((labels.classes == name) & (labels.images == detections.images[i]))
        shared = shapely.area(shapely.intersection(found, true[rivals]))
        iou = shared / (found.area + shapely.area(true[rivals]) - shared)
        if iou.max(initial=0) <= threshold:
            outcomes.append((False, detections.scores[i]))
        elif not labels.difficult[best := rivals[iou.argmax()]]:
            outcomes.append((best not in taken, detections.scores[i]))
            taken.add(best)
    right, scores = np.transpose(outcomes)
    points = np.flatnonzero(np.diff(scores, append=-np.inf))  # the last detection of each score
    hits = np.cumsum(right)[points]
    recall = hits / np.sum((labels.classes == name) & ~labels.difficult)
    precision = hits / (points + 1)
    if form == "area":
        return sum(step * precision[i:].max() for i, step in enumerate(np.diff(recall, prepend=0)))
    return np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)])


@pytest.mark.parametrize("digits", [1, 15])
@pytest.mark.parametrize("form", ["11-point", "area"])
def test_crowded_scenes_against_a_plain_loop(form, digits, monkeypatch):
    monkeypatch.setattr(candidates, "PAIRS_AT_A_TIME", 100)  # several batches
    rng = np.random.default_rng(1)
    quads = box_corners(rng.uniform([0, 0, 20, 10, 0], [25, 25, 40, 20, 1], (90, 5))) + rng.normal(
        0, 1, (90, 8)
    )
    quads[:8] = quads[:8, [0, 1, 4, 5, 2, 3, 6, 7]]  # self-crossing
    quads[8:16, :2] = 0.6 * quads[8:16, :2] + 0.4 * quads[8:16, 4:6] + 2  # some of these are concave
    labels = Labels(rng.integers(0, 3, 90), rng.integers(0, 2, 90), quads, rng.random(90) < 0.2)
    source = rng.integers(0, 90, 240)
    boxes = quads[source] + rng.normal(0, 1, (240, 8)) * rng.uniform(0, 4, (240, 1))
    images = labels.images[source] + (rng.random(240) < 0.1)
    detections = Detections(images, labels.classes[source], boxes, rng.random(240).round(digits))
    scores = score(detections, labels, form)
    for name in (0, 1):
        for threshold in (0.5, 0.75, 0.9):
            expected = plain_ap(detections, labels, name, threshold, form)
            assert 0 < expected < 1
            assert scores.classes[name].ap[threshold] == pytest.approx(expected, abs=1e-12)


def test_merged_tiles_keep_the_same_of_tied_boxes_with_one_centre_in_any_order():
    corners = np.array([[-x, -y, x, -y, x, y, -x, y] for x, y in ((4, 4), (5, 3), (3, 5))], float)
    same = np.zeros(3, np.intp)
    for order in itertools.permutations(corners):
        (kept,) = without_duplicates(np.array(order), same, same, np.ones(3), 0.3)
        assert order[kept].tolist() == corners[1].tolist()


def test_tied_scores_make_one_point_in_any_order():
    found, true = [square(x) for x in (0, 1, 50, 20)], Labels([0, 0], [0, 0], [square(0), square(20)])
    for order in itertools.permutations(found):
        assert score(Detections([0] * 4, [0] * 4, order, [0.5] * 4), true, "area").map50 == 0.5


@pytest.mark.parametrize("difficult", [0, 1])
def test_of_equal_labels_the_first_is_taken(difficult):
    for true in ([square(0), square(0)], [square(-1), square(1)], [square(1), square(-1)]):
        assert one_class([square(0)], true, [difficult, 1 - difficult]).map50 == 1 - difficult


def check_best_labels(found, true):
    """Each pair is an image."""
    rows, expected = np.arange(len(true)), skew_iou(found, true)
    label, iou = matching.best_labels(found, rows, true, rows, lambda *_: None)
    above = expected > 0.5 + 1e-9
    np.testing.assert_array_equal(label[above], rows[above])
    np.testing.assert_allclose(np.maximum(iou, 0.5), np.maximum(expected, 0.5), atol=1e-8, rtol=0)


@pytest.mark.parametrize("kind", QUAD_FAMILIES)
def test_no_match_is_missed(kind):
    check_best_labels(*quad_family(kind, 500))


def test_no_match_is_missed_at_the_end_of_a_triangle_or_of_a_dent():
    """These detections do not hold their labels' centroids."""
    triangle, boomerang = [0, 0, 0, 0, 100, -9, 100, 9], [0, 0, 40, 0, 1, 4, 0, 90]
    found = np.array([[70, -6.3, 100, -9, 100, 9, 70, 6.3], [0, 0, 40, 0, 1, 4, 0, 4]])
    true = np.array([triangle, boomerang])
    assert (skew_iou(found, true) > 0.5).all()
    check_best_labels(found, true)


def test_an_edge_that_doubles_back_within_rounding_is_read_as_by_shapely():
    corners = np.random.default_rng(0).integers(0, 4, (3000, 8)).astype(float).view(complex)
    true = (corners * (0.3 + 0.7j)).view(float)
    found = true.reshape(-1, 4, 2)[:, [0, 2, 1, 3]].reshape(-1, 8)
    solid = shapely.area(shapely.convex_hull(shapely.linestrings(true.reshape(-1, 4, 2)))) > 1e-6
    check_best_labels(found[solid], true[solid])


def test_rectangles_and_corners_score_alike():
    found, true = family("thin", 300)
    images = np.arange(300) % 7
    results = [
        score(Detections(images, images % 2, a, np.arange(300)), Labels(images, images % 2, b))
        for a in (found, box_corners(found))
        for b in (true, box_corners(true))
    ]
    assert 0 < results[0].map50 < 1
    assert results == [results[0]] * 4


@pytest.mark.parametrize("step", [0, 3])
def test_stacked_and_thin_diagonal_labels_make_few_pairs(step):
    shift = np.arange(3000)[:, None] * step
    quads = box_corners([0, 0, 20_000, 2, np.pi / 4] + shift * [1, -1, 0, 0, 0])
    group = np.zeros(len(quads), np.intp)
    assert sum(len(pairs) for pairs, _, _ in candidates.candidates(quads, group, quads, group)) == len(quads)


def test_classes_as_numbers_far_apart_as_names_or_as_indices():
    found, true = [square(0), square(50), square(0)], [square(0), square(20)]

    def aps(first, second, **keywords):
        detections = Detections([0] * 3, [first, second, first], found, [3, 2, 1])
        scores = score(detections, Labels([0, 0], [first, second], true), **keywords)
        return [(name, result.ap[0.5]) for name, result in scores.classes.items()]

    assert aps(2**62, -(2**62)) == [(-(2**62), 0), (2**62, 1)]
    assert aps("ship", "car") == aps(0, 2, names=["ship", "unused", "car"]) == [("car", 0), ("ship", 1)]
    with pytest.raises(InputError, match="class 2 is not an index"):
        aps(0, 2, names=["ship"])


def test_a_duplicate_is_false_and_a_difficult_match_is_neither():
    found, true = [square(x) for x in (40, 0, 0, 40, 20)], [square(x) for x in (0, 20, 40)]
    assert one_class(found, true, [0, 0, 2], "area").map50 == pytest.approx((1 + 2 / 3) / 2)
    assert one_class(found, true, [0, 0, 2]).map50 == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_the_iou_must_exceed_the_threshold():
    scores = one_class([square(0, 7.5)], [square(0)])
    assert list(scores.mean_ap.values()) == [float(threshold < 0.75) for threshold in THRESHOLDS]
    assert scores.map50_95 == 0.5


def test_three_shared_edges_at_any_angle():
    """Plain Shapely finds no overlap in about one of these pairs in 500."""
    true = np.random.default_rng(2).uniform([0, 0, 10, 10, -3], [0, 0, 90, 90, 3], (5000, 5))
    found = true * [1, 1, 0.75, 1, 1]
    found[:, :2] += true[:, 2:3] / 8 * np.stack([np.cos(true[:, 4]), np.sin(true[:, 4])], axis=1)
    ids = np.arange(len(true))
    scores = score(Detections(ids, 0 * ids, found, ids), Labels(ids, 0 * ids, true), "area")
    assert (scores.mean_ap[0.7], scores.map75) == (1, 0)


def test_empty_and_degenerate_input():
    assert one_class([], [square(0)]).map50 == 0
    assert (
        one_class([square(0, 0), [0] * 8, square(0)], [square(0), square(0, 0)], form="area").map50 == 1 / 6
    )
    with pytest.raises(InputError, match="nothing to find"):
        one_class([square(0)], [square(0)], [1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[1, 2, 3, 4]]}, "detections.boxes has shape"),
        ({"scores": [np.nan]}, r"detections.scores\[0\]"),
        ({"images": [0, 1]}, "detections.images has shape"),
        ({"classes": ["0"]}, "all numbers or all names"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(InputError, match=message):
        score(Detections([0], [0], [square(0)], [1])._replace(**change), Labels([0], [0], [square(0)]))
