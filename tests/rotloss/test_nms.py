"""nms against a plain loop over the oracle, and on the inputs that could make it slow or wrong."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import rotloss
import rotref
from rotbench.boxes.families import boxes, generator, jittered
from rotbench.checks.memory import peak_bytes
from rotloss import ordering


def crowd(count):
    rng = generator(0, "crowd")
    objects = boxes(rng, max(1, count // 6)) * [0.4, 0.4, 1, 1, 1]
    return jittered(rng, np.resize(objects, (count, 5))).astype(np.float32), rng.random(count).round(2)


def kept(on, boxes, threshold):
    """Of float64 boxes that are already ranked."""
    boxes = on.tensor(boxes, torch.float64)
    return rotloss.nms(boxes, boxes.new_ones(len(boxes)), threshold, backend=on.backend).tolist()


@pytest.mark.parametrize(
    ("count", "threshold"), [(0, 0.3), (1, 0.3), (17, 0), (17, 0.3), (40, 1), (600, 0), (750, 0.3)]
)
def test_it_equals_a_plain_loop_over_the_oracle(count, threshold, on, monkeypatch):
    if on.backend == "triton":
        monkeypatch.setattr("rotloss.gpu.nms.SLAB", 256)
    found, scores = crowd(count)
    for labels in (None, np.arange(count) % 3 * 1000 - 7):
        given = labels if labels is None else on.tensor(labels, torch.int64)
        got = rotloss.nms(on.tensor(found), on.tensor(scores), threshold, given, backend=on.backend)
        assert got.dtype is torch.int64
        assert got.tolist() == rotref.nms(found, scores, threshold, labels).tolist()


def test_corners_of_any_winding(on):
    found, scores = crowd(200)
    rng = generator(0, "quadrilaterals")
    corners = rotref.box_corners(found).reshape(-1, 4, 2) + rng.normal(0, 4, (200, 4, 2))
    corners[::2] = np.roll(corners[::2, ::-1], 1, 1)
    corners[::11] = corners[::11, :1]
    corners = corners.reshape(-1, 8).astype(np.float32)
    got = rotloss.nms(on.tensor(corners), on.tensor(scores), 0.3, backend=on.backend)
    assert got.tolist() == rotref.nms(corners, scores, 0.3).tolist()


@pytest.mark.parametrize("threshold", [0, 0.2])
def test_needles_among_padding(threshold, on):
    rng = generator(0, "needles")
    found = rng.random((300, 5)) * [60, 60, 500, 0.3, 1e-3] + [1e6, -1e6, 100, 0, 0.7]
    found[::5], found[1::7, 4] = 0, 2.5
    assert kept(on, found, threshold) == rotref.nms(found, np.ones(300), threshold).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_it_drops_a_duplicate_in_half_precision(dtype, on):
    twins = [[233.25, 276, 160, 50.625, -3.0371], [233.625, 276.75, 160.875, 52.6562, -2.998]]
    assert rotloss.nms(
        on.tensor(twins, dtype), on.tensor([0.5, 0.9], dtype), 0.5, backend=on.backend
    ).tolist() == [1]


@pytest.mark.parametrize("threshold", [0, 0.5])
def test_it_drops_a_duplicate_of_any_size(threshold, on):
    sides = [1e-250, 1e-160, 1e-40, 1, 1e40, 1.3e154, 1e200, 1.7e308]
    for side in sides:
        assert kept(on, [[0, 0, side, side, 0.3]] * 2, threshold) == [0], side
    found = [[0, 0, side, side, 0.3] for side in sides] * 3
    assert kept(on, found, 0.5) == list(range(len(sides)))


def test_it_follows_a_chain_and_leaves_bad_boxes_alone(on):
    chain = [[3 * i, 0, 10, 10, 0] for i in range(99)] + [[math.nan, 0, 10, 10, 0], [999, 0, 10, 10, 0]]
    scores = on.tensor([*range(200, 101, -1), 300, math.nan])
    assert rotloss.nms(on.tensor(chain), scores, 0.5, backend=on.backend).tolist() == [
        99,
        *range(0, 99, 2),
        100,
    ]
    assert kept(on, [[0, 0, math.inf, 4, 0], [0, 0, 4, 4, 0]] * 9, 0) == [0, 1, *range(2, 18, 2)]


@pytest.mark.parametrize("threshold", [0, 0.3])
@pytest.mark.parametrize("far", [1e20, -3e38, 1.7e308])
def test_a_box_far_away_changes_nothing_for_the_rest(far, threshold):
    found = torch.from_numpy(crowd(300)[0]).double()
    expected = rotloss.nms(found, torch.ones(300), threshold).tolist()
    for x, y in ((far, 0), (0, far), (far, far)):
        more = torch.cat([found, found.new_tensor([[x, y, 9, 4, 0.3]])])
        assert rotloss.nms(more, torch.ones(301), threshold).tolist() == [*expected, 300]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [60, 600])
def test_a_nan_score_of_either_sign_ranks_last(dtype, count, on, monkeypatch):
    def as_on_cuda(keys, **options):
        return keys.masked_fill(keys.isnan() & keys.signbit(), -math.inf).argsort(**options)

    scores = on.tensor([math.nan, -math.nan, -math.inf, -0.0, 0.0, math.inf] * (count // 6), dtype)
    expected = sorted(range(count), key=lambda i: (3, 3, 2, 1, 1, 0)[i % 6])
    assert rotloss.nms(scores.new_zeros(count, 5), scores, 1, backend=on.backend).tolist() == expected
    if on.device == "cpu":
        monkeypatch.setattr(torch, "argsort", as_on_cuda)
        assert ordering.ranking(scores).tolist() == expected


def kept_and_steps(monkeypatch, found, threshold, groups=None):
    """The worker comes back to Python after a fixed amount of work, so its calls count that work."""
    from rotloss.cpu import nms

    workers, compiled = [], nms._compiled
    monkeypatch.setattr(nms, "_compiled", lambda k: workers.append(Mock(wraps=compiled(k))) or workers[0])
    indices = rotloss.nms(torch.from_numpy(found), torch.ones(len(found)), threshold, groups)
    return len(indices), workers[0].function.call_count


STEPS = np.arange(20_000)[:, None]
APART = {
    "padding": np.zeros((20_000, 5)),
    "corners padded with -1": np.full((20_000, 8), -1),
    "corners in line": np.tile([0, 0, 9, 5, 9, 5, 0, 0], (20_000, 1)),
    "lines": np.tile([0, 0, 9, 0, 0.4], (20_000, 1)),
    "diagonals": STEPS * [0.1, 0, 0, 0, 0] + [0, 0, 9000, 0.01, 0.6],
    "diagonals two ways": STEPS * [0.1, 0, 0, 0, 0]
    + [0, 0, 9000, 0.01, 0.6]
    + STEPS % 2 * [0, 1e4, 0, 0, 1.7],
}


@pytest.mark.parametrize("threshold", [0, 0.5])
@pytest.mark.parametrize("name", APART)
def test_boxes_that_do_not_touch_take_few_steps(name, threshold, monkeypatch):
    count, steps = kept_and_steps(monkeypatch, APART[name], threshold)
    assert count == 20_000
    assert 1 <= steps <= 4  # meeting every pair would take 50


def test_one_large_group_among_many_small_takes_few_steps(monkeypatch):
    row = np.random.default_rng(0).permutation(STEPS * [20, 0, 0, 0, 0] + [0, 0, 9, 9, 0])
    count, steps = kept_and_steps(monkeypatch, row, 0.5, torch.arange(20_000).clamp(max=2000))
    assert count == 20_000
    assert 1 <= steps <= 6


def test_large_boxes_that_are_dropped_slow_nothing(monkeypatch):
    found = np.hstack([STEPS % 200, STEPS // 200, np.tile([0.5, 0.5, 0], (20_000, 1))])
    found[::5, 2:4] = 5000
    count, steps = kept_and_steps(monkeypatch, found, 0.5)
    assert count == 16_001
    assert 1 <= steps <= 4


def test_it_resumes_where_it_came_back_to_python():
    spokes = np.random.default_rng(0).permutation(
        STEPS[:2500] * [0, 0, 0, 0, math.pi / 2500] + [0, 0, 99, 0.5, 0]
    )
    found = torch.from_numpy(spokes)
    clashes, alive = (
        (rotloss.pairwise_skew_iou(found, found) > 0.9).triu(1),
        torch.ones(2500, dtype=torch.bool),
    )
    for i in range(2500):
        alive &= ~(clashes[i] & alive[i])
    assert rotloss.nms(found, torch.ones(2500), 0.9).tolist() == alive.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("named", "arguments"),
    [
        ("boxes", (torch.ones(3, 4), torch.ones(3), 0.5)),
        ("scores", (torch.ones(3, 5), torch.ones(2), 0.5)),
        ("threshold", (torch.ones(3, 5), torch.ones(3), 50)),
        ("groups", (torch.ones(3, 5), torch.ones(3), 0.5, [0, 1, 2])),
    ],
)
def test_it_names_a_wrong_argument(named, arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{named}"):
        rotloss.nms(*arguments)


def test_100000_boxes_need_little_memory():
    boxes = torch.rand(100_000, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [4000, 4000, 60, 20, 3]
    )
    rotloss.nms(boxes[:9], boxes[:9, 4], 0.5)
    assert peak_bytes(lambda: rotloss.nms(boxes, boxes[:, 4], 0.5), "cpu") < 400 * len(boxes)
