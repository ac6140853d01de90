"""Pair lists, choices in groups, Fast-NMS and cost matrices, against their definitions."""

import math

import numpy as np
import pytest
import shapely
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import rotloss
import rotref
from rotbench.checks.memory import peak_bytes
from rotbench.output.environment import threads
from rotloss.assignment import (
    best_in_groups,
    fast_nms,
    overlapping_pairs,
    pairs,
    points_in_boxes,
    rank_in_groups,
)
from rotloss.conventions import convert
from rotloss.formula.kernel import Kernel
from rotloss.formula.search import Search
from rotref import assignment as reference

LOW, SPAN = np.array([0, 0, 3, 3, -4]), np.array([150, 150, 50, 20, 8])


def scattered(count, seed=0):
    return (LOW + SPAN * np.random.default_rng(seed).random((count, 5))).astype(np.float32).astype(float)


def clustered(count):
    return (np.repeat(scattered(count // 6), 6, 0) + 0.1 * (scattered(count, 1) - SPAN / 2) / 3).astype(
        np.float32
    )


def grid(side, step):
    return np.indices((side, side)).reshape(2, -1).T[:, ::-1] * float(step)


def listed(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("rows", "columns", "threshold", "mode", "dtype", "corners"),
    [
        (19, 530, 0.0, "iou", torch.float32, False),
        (3, 1, 0.0, "iou", torch.float32, False),
        (9, 64, 0.2, "iou", torch.float64, False),
        (9, 65, 0.5, "iof", torch.float32, False),
        (5, 70, 0.1, "iou", torch.float32, True),
    ],
)
def test_overlapping_pairs_are_the_matrix_above_the_threshold(
    rows, columns, threshold, mode, dtype, corners, on
):
    a, b = scattered(rows), scattered(columns, 1)
    b[0] = a[0]
    a, b = on.tensor(a, dtype), on.tensor(b, dtype)
    a = convert(a, "le90", "corners") if corners else a
    matrix = rotloss.pairwise_skew_iou(a, b, mode, backend=on.backend)
    i, j, values = overlapping_pairs(a, b, threshold, mode, backend=on.backend)
    assert listed(i, j) == listed(*(matrix > threshold).nonzero().T) != []
    assert_close(values, matrix[i, j], rtol=0, atol=1e-6)


def test_upright_boxes_are_rounded_as_pytorch_rounds(on):
    a, b = (on.tensor(np.hstack([x[:, :2], x[:, :2] + x[:, 2:4]])) for x in (scattered(9), scattered(300, 1)))
    shared = (
        (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(0).prod(2)
    )
    own, other = ((x[:, 2:] - x[:, :2]).prod(1) for x in (a, b))
    for mode, matrix in (("iou", shared / (own[:, None] + other - shared)), ("iof", shared / own[:, None])):
        i, j, values = overlapping_pairs(a, b, mode=mode, backend=on.backend)
        assert listed(i, j, values) == listed(*matrix.nonzero().T, matrix[matrix > 0])


@pytest.mark.parametrize("corners", [False, True])
def test_points_in_boxes(corners, on):
    boxes, points = scattered(11), grid(37, 4.3)
    boxes[0], points[5] = (43, 43, 20, 8, 0), (53, 47)  # a corner, which counts
    given = on.tensor(rotref.box_corners(boxes).reshape(-1, 8) if corners else boxes)
    got = listed(*points_in_boxes(given, on.tensor(points.copy()), backend=on.backend))
    assert got == listed(*reference.points_in_boxes(boxes, points))
    assert (0, 5) in got


def test_points_in_any_quadrilateral(on):
    """Corners on a small lattice give convex, dented, crossing and collapsed shapes, and points on edges."""
    quads, points = 2.0 * np.random.default_rng(0).integers(0, 4, (60, 4, 2)), grid(7, 1)
    polygons = shapely.polygons(quads)
    shapes = np.where(shapely.is_valid(polygons), polygons, shapely.convex_hull(shapely.multipoints(quads)))
    expected = np.nonzero(shapely.intersects(shapes[:, None], shapely.points(points)))
    got = points_in_boxes(on.tensor(quads.reshape(-1, 8)), on.tensor(points.copy()), backend=on.backend)
    assert listed(*got) == listed(*expected)


@pytest.mark.parametrize("search", [points_in_boxes, pairs.points_in_rectangles])
def test_corners_with_no_width_hold_only_the_points_on_their_line(search, on):
    lines = on.tensor([[0, 0, 0, 0, 8, 8, 8, 8], [0, 0, 8, 8, 8, 8, 0, 0]])
    points = on.tensor([[1, 7], [4, 4], [7, 1], [9, 9]])
    assert listed(*search(lines, points, backend=on.backend)) == [(0, 1), (1, 1)]


def test_ranks_of_lazily_negated_tensors():
    values, groups = (torch._neg_view(-torch.tensor(x)) for x in ([1.0, 2.0, 3.0], [1, 0, 1]))
    assert rank_in_groups(values, groups).tolist() == [1, 0, 0]


def test_what_is_not_finite_is_in_no_pair(on):
    boxes = on.tensor([[5, 5, 4, 4, 0]] * 20)
    boxes[:17, 0], boxes[17, 2], boxes[18, 4] = math.nan, math.inf, math.nan
    assert listed(*overlapping_pairs(boxes, boxes, backend=on.backend)) == [(19, 19, 1.0)]
    assert listed(*points_in_boxes(boxes, boxes[16:18, :2], backend=on.backend)) == [(19, 1)]
    assert len(fast_nms(boxes, boxes[:, 1], 0.5, metric="probiou", backend=on.backend)) == 20


def test_nothing_to_find(on):
    boxes = on.tensor(scattered(3))
    for a, b in ((boxes[:0], boxes), (boxes, boxes[:0]), (boxes, boxes + on.tensor([1e4, 0, 0, 0, 0]))):
        found = overlapping_pairs(a, b, backend=on.backend)
        assert [(len(x), x.dtype) for x in found] == [(0, torch.int64), (0, torch.int64), (0, torch.float32)]
    assert fast_nms(boxes[:0], boxes[:0, 0], 0.5, backend=on.backend).tolist() == []
    nothing = boxes[:0, 0]
    assert rank_in_groups(nothing, nothing.long()).tolist() == []
    assert listed(*best_in_groups(nothing, nothing.long(), 1)) == [(-math.inf, -1)]


@pytest.mark.parametrize(
    ("metric", "threshold", "grouped"),
    [("iou", 0.3, True), ("probiou", 0.7, False), ("probiou", 0.01, True), ("probiou", 1, False)],
)
def test_fast_nms(metric, threshold, grouped, on):
    boxes = clustered(48 if on.backend == "triton" else 720).astype(float)
    scores, groups = scattered(len(boxes), 2)[:, 0] // 5, np.arange(len(boxes)) % 2 * 2**40 + 2**50
    if metric == "iou":
        # The oracle is slow, so it is spared the pairs whose circumscribed circles are apart.
        radii, likeness = np.hypot(*boxes[:, 2:4].T) / 2, np.zeros((len(boxes), len(boxes)))
        i, j = np.triu(
            np.linalg.norm(boxes[:, None, :2] - boxes[:, :2], axis=2) <= radii[:, None] + radii
        ).nonzero()
        likeness[i, j] = likeness[j, i] = rotref.skew_iou(boxes[i], boxes[j])
    else:
        likeness = 1 - reference.cost_matrix(rotref.probiou_loss, boxes, boxes)
    given = on.tensor(groups, torch.int64) if grouped else None
    got = fast_nms(on.tensor(boxes), on.tensor(scores), threshold, given, metric=metric, backend=on.backend)
    assert (
        got.tolist() == reference.fast_nms(likeness, scores, threshold, groups if grouped else None).tolist()
    )
    assert (len(got) == len(boxes)) == (threshold == 1)


def test_a_dropped_box_still_drops_others(on):
    chain, scores = on.tensor([[x, 0, 10, 10, 0] for x in (0, 3, 6)]), on.tensor([3, 2, 1])
    assert rotloss.nms(chain, scores, 0.5, backend=on.backend).tolist() == [0, 2]
    assert fast_nms(chain, scores, 0.5, backend=on.backend).tolist() == [0]


def test_stacked_boxes_take_no_memory_for_their_pairs():
    boxes, scores = torch.tensor([[9.0, 9, 8, 4, 1]]).expand(30_000, 5), torch.zeros(30_000)
    assert fast_nms(boxes, scores, 0.7, metric="probiou").tolist() == [0]
    assert peak_bytes(lambda: fast_nms(boxes, scores, 0.7, metric="probiou"), "cpu") < 500 * len(boxes)


def test_pairs_do_not_depend_on_the_threads_or_the_size_of_the_pool(monkeypatch):
    a, b = (torch.tensor(scattered(count, count)).float() for count in (300, 900))
    with threads(1):
        alone = overlapping_pairs(a, b)
    monkeypatch.setattr("rotloss.cpu.search._FIRST_POOL", 10)
    with threads(3):
        assert_close(overlapping_pairs(a, b), alone, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("spacing", [1, -1, 2**40])
@pytest.mark.parametrize("count", [200, 500])
def test_choices_in_groups(dtype, spacing, count, on):
    rng = np.random.default_rng(0)
    values = rng.choice([-math.inf, -2.5, -1, -0.0, 0.0, 0.5, 3, math.inf, math.nan], count)
    groups, ordered = rng.integers(0, 40, count), np.where(np.isnan(values), -math.inf, values)
    given = on.tensor(values, dtype)
    ranks = rank_in_groups(given, on.tensor(groups * spacing, torch.int64))
    assert ranks.tolist() == reference.rank_in_groups(ordered, groups).tolist()
    best = best_in_groups(given, on.tensor(groups, torch.int64), 42)
    assert listed(*best) == listed(*reference.best_in_groups(ordered, groups, 42))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: overlapping_pairs(x[:, :4], x), r"b must have shape \(\.\.\., 4\)"),
        (lambda x: overlapping_pairs(x, x, -0.1), "threshold must be a number from 0 to 1"),
        (lambda x: points_in_boxes(x[:, :2], x), "boxes must have shape"),
        (lambda x: fast_nms(x, x[0], 0.5), r"scores must have shape \(3,\)"),
        (lambda x: fast_nms(x, x[:, 0], 0.5, metric="giou"), "metric must be one of iou, probiou"),
        (lambda x: rank_in_groups(x[0], x[0]), "groups int64"),
        (lambda x: best_in_groups(x, x.long(), 2), r"shape \(N,\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3, 5))


class Assign(torch.nn.Module):
    def forward(self, boxes, scores, points):
        owner, anchor, iou = overlapping_pairs(boxes, boxes, 0.1)
        choices = rank_in_groups(iou, owner), *best_in_groups(iou, anchor, boxes.shape[0])
        kept = fast_nms(boxes, scores, 0.3, (scores * 50).long() % 2)
        return owner, anchor, iou, *choices, kept, *points_in_boxes(boxes, points)


def exported(module, inputs):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(module, inputs, dynamic_shapes=(rows, rows, None)).module()


def compiled(module, inputs):
    return torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("record", [exported, compiled, torch.jit.trace])
def test_a_recorded_program_gives_the_pairs_of_new_boxes(record):
    def inputs(count):
        scores = torch.rand(count, generator=torch.Generator().manual_seed(0))
        return torch.tensor(clustered(count)), scores, torch.tensor(grid(15, 10)).float()

    program = record(Assign(), inputs(12))
    assert_close(program(*inputs(60)), Assign()(*inputs(60)), rtol=0, atol=0)


@pytest.mark.parametrize("width", [4, 5, 8])
def test_zero_padding_meets_no_bounds(width):
    """The kernel is replaced by one that accepts every pair that gets past the bounds."""
    accept_all = Kernel(lambda a, b, anchor: a[0] * b[0] + 1, "float32", (width, width))
    search = Search(accept_all, pairs.box_bounds, pairs.box_bounds)
    boxes = torch.zeros(5, width)
    boxes[2] = torch.tensor({4: [-1, -1, 1, 1], 5: [0, 0, 2, 2, 0], 8: [-1, -1, 1, -1, 1, 1, -1, 1]}[width])
    assert listed(*pairs.run_search(search, 0.0, boxes, boxes, "cpu")[:2]) == [(2, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_fast_nms_makes_no_float64_tensor(dtype):
    """Apple's GPUs have no float64."""

    class WithoutFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    boxes, scores = torch.tensor([[0.0, 0, 4, 2, 0]] * 3), torch.tensor([0, 1, 1]).to(dtype)
    with WithoutFloat64():
        assert fast_nms(boxes, scores, 0.5, torch.tensor([0, 1, 1])).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["kld", "modulated_8p", "skew_iou", "eel"])
def test_cost_matrix(name, on):
    pred, target = scattered(21), scattered(3, 1)
    parameters = {"kld": {"tau": 2.0}, "skew_iou": {"mode": "giou"}, "eel": {"tsize": 8}}.get(name, {})
    expected = reference.cost_matrix(getattr(rotref, f"{name}_loss"), pred, target, **parameters)
    got = rotloss.cost_matrix(name, on.tensor(pred), on.tensor(target), backend=on.backend, **parameters)
    assert_close(got, on.tensor(expected), rtol=1e-4, atol=1e-5)


def lopsided(pred, target, power=2.0):
    return (pred[..., :2] - 2 * target[..., :2]).abs().pow(power).sum(-1)


def test_cost_matrix_of_a_fused_loss(on):
    pred, target = on.tensor(scattered(4)), on.tensor(scattered(19, 1))
    got = rotloss.cost_matrix(rotloss.fuse(lopsided), pred, target, backend=on.backend, power=1.5)
    assert_close(got, lopsided(pred[:, None], target, 1.5), rtol=1e-5, atol=1e-4)


class Lopsided(torch.nn.Module):
    power = 2.0

    def forward(self, pred, target):
        return lopsided(pred, target, self.power)


@pytest.mark.parametrize("wrap", [rotloss.fuse, lambda module: rotloss.nn.Loss(rotloss.fuse(module))])
def test_keywords_override_the_settings_of_a_fused_module(wrap):
    pred, target = torch.tensor(scattered(4)), torch.tensor(scattered(3, 1))
    own = Lopsided()
    got = rotloss.cost_matrix(wrap(own), pred, target, power=1.5)
    assert_close(got, lopsided(pred[:, None], target, 1.5))
    assert own.power == 2
    for keywords, tau in (({}, 2.0), ({"tau": 3.0}, 3.0)):
        got = rotloss.cost_matrix(wrap(rotloss.nn.KLDLoss(tau=2.0)), pred, target, **keywords)
        assert_close(got, rotloss.cost_matrix("kld", pred, target, tau=tau))


def test_cost_matrix_with_a_gradient_an_anchor_or_no_boxes():
    pred, target, anchor = (
        torch.tensor(scattered(count, seed)).float() for seed, count in enumerate((4, 3, 4))
    )
    columns = [
        rotloss.l1_loss(pred.requires_grad_(), box.expand(4, 5), anchor=anchor, reduction="none")
        for box in target
    ]
    got, expected = rotloss.cost_matrix(rotloss.l1_loss, pred, target, anchor=anchor), torch.stack(columns, 1)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(matrix.square().sum(), pred) for matrix in (got, expected)))
    assert rotloss.cost_matrix("kld", pred.detach(), target[:0]).shape == (4, 0)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("kld", {"reduction": "sum"}, "no reduction"),
        ("kl", {}, "must be one of"),
        ("kld:tau=1", {}, "as keyword arguments"),
    ],
)
def test_what_cost_matrix_refuses(name, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotloss.cost_matrix(name, torch.ones(2, 5), torch.ones(3, 5), **parameters)
