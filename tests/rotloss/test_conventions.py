"""Conversions keep the box, land in their range and come back, on the boundaries too."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rotref
from rotloss import conventions
from rotloss.conventions import NAMES, convert
from rotloss.mapping import map_rows
from rotloss.rectangles import least_area_rectangles

PI = math.pi
# (low, high, whether the high end is the closed one)
RANGES = {
    "le90": (-PI / 2, PI / 2, False),
    "le135": (-PI / 4, 3 * PI / 4, False),
    "oc": (-PI / 2, 0, False),
    "oc_positive": (0, PI / 2, True),
    "opencv": (-90, 0, False),
    "opencv_positive": (0, 90, True),
}
DTYPES = [torch.float32, torch.float64]


def half_turn(name):
    return {"opencv": 180, "opencv_positive": 180, "cxcywhr": -180, "xywhr": -180}.get(name, PI)


def sample(name, dtype):
    """Wide, tall, square and thin boxes at every eighth of a turn, just beside it, and at random."""
    if name == "corners":
        return convert(sample("radians", dtype), "radians", "corners")
    random = torch.Generator().manual_seed(0)
    marks = (torch.arange(-12, 13, dtype=torch.float64) * half_turn(name) / 4).to(dtype)
    beside = [marks.nextafter(marks + step) for step in (-1, 1)] + [marks + step for step in (-1e-9, 1e-6)]
    scattered = (torch.rand(60, generator=random, dtype=dtype) - 0.5) * 8 * half_turn(name)
    angles = torch.cat([marks, *beside, scattered])
    sides = torch.tensor([[40, 10], [10, 40], [25, 25], [100, 1]], dtype=dtype).repeat(len(angles), 1)
    centres = torch.rand(len(sides), 2, generator=random, dtype=dtype) * 100
    return torch.cat([centres, sides, angles.repeat_interleave(4)[:, None]], 1)


def points(boxes, name):
    """The corners as complex numbers, worked out apart from the code under test."""
    boxes = boxes.double()
    if name == "corners":
        return torch.complex(boxes[:, 0::2], boxes[:, 1::2])
    x, y, w, h, angle = boxes.T[..., None]
    offsets = torch.complex(w * torch.tensor([-1, 1, 1, -1]), h * torch.tensor([-1, -1, 1, 1])) / 2
    if name == "xywhr":
        offsets = offsets - offsets[:, :1]
    return torch.complex(x, y) + offsets * torch.exp(1j * angle * PI / half_turn(name))


def assert_same_boxes(a, b, dtype):
    distance = (a[:, :, None] - b[:, None]).abs()
    # A few roundings of coordinates, and of angles of several turns, at 100 pixels.
    assert max(distance.amin(1).max(), distance.amin(2).max()) < 2000 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("source", "target"), list(itertools.product(NAMES, NAMES)))
def test_there_and_back(source, target, dtype):
    boxes = sample(source, dtype)
    there = convert(boxes, source, target)
    assert there.dtype == dtype
    assert_same_boxes(points(there, target), points(boxes, source), dtype)
    assert_same_boxes(points(convert(there, target, source), source), points(boxes, source), dtype)
    assert torch.equal(convert(there, target, target), there)
    if target in RANGES:
        (low, high, closed_above), angle = RANGES[target], there[:, 4]
        assert ((low < angle) & (angle <= high) if closed_above else (low <= angle) & (angle < high)).all()
    if target.startswith("le"):
        assert (there[:, 2] >= there[:, 3]).all()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(NAMES[:-1], NAMES)))
def test_the_numbers_come_back_away_from_boundaries(source, target):
    boxes = convert(sample(source, torch.float64)[-240:], source, source)
    boxes = boxes[boxes[:, 2] != boxes[:, 3]]
    if source not in RANGES:  # any angle is valid, so compare in a convention that has one answer
        boxes, source = convert(boxes, source, "le90"), "le90"
    torch.testing.assert_close(convert(convert(boxes, source, target), target, source), boxes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", RANGES)
def test_each_end_of_a_range(name, dtype):
    low, high, closed_above = RANGES[name]
    closed, opened = (high, low) if closed_above else (low, high)
    kept, wrapped = convert(
        torch.tensor([[1, 2, 8, 4, closed], [1, 2, 8, 4, opened]], dtype=dtype), name, name
    )
    assert torch.equal(kept, torch.tensor([1, 2, 8, 4, closed], dtype=dtype))
    sides = [8, 4] if name.startswith("le") else [4, 8]
    torch.testing.assert_close(wrapped, torch.tensor([1, 2, *sides, closed], dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("box", "source", "target", "expected"),
    [
        ([8, 4, -90], "opencv", "le90", [8, 4, -PI / 2]),
        ([4, 8, -90], "opencv", "le90", [8, 4, 0]),
        ([8, 4, -45], "opencv", "le135", [8, 4, -PI / 4]),
        ([8, 4, 0], "le90", "opencv", [4, 8, -90]),
        ([8, 4, 0], "le90", "oc_positive", [4, 8, PI / 2]),
        ([8, 4, PI / 2], "le135", "le90", [8, 4, -PI / 2]),
        ([8, 4, 30], "cxcywhr", "radians", [8, 4, -PI / 6]),
        ([-8, 4, 0], "radians", "le90", [8, 4, 0]),
    ],
)
def test_known_boxes(box, source, target, expected, dtype):
    result = convert(torch.tensor([1, 2, *box], dtype=dtype), source, target)
    torch.testing.assert_close(result, torch.tensor([1, 2, *expected], dtype=dtype))


def test_torchvision_agrees():
    ops = pytest.importorskip("torchvision", minversion="0.26").ops  # which has the IoU of rotated boxes
    boxes = sample("radians", torch.float64)[-240:]
    theirs, corners = convert(boxes, "radians", "cxcywhr"), convert(boxes, "radians", "corners")
    torch.testing.assert_close(ops.box_convert(theirs, "cxcywhr", "xyxyxyxy"), corners)
    from_corner = ops.box_convert(theirs, "cxcywhr", "xywhr")
    torch.testing.assert_close(convert(boxes, "radians", "xywhr"), from_corner)
    torch.testing.assert_close(convert(from_corner, "xywhr", "corners"), corners)
    back = convert(corners, "corners", "radians")
    torch.testing.assert_close(points(back, "radians"), points(boxes, "radians"))  # in the same order
    iou = ops.box_iou(theirs[:-1], theirs[1:], fmt="cxcywhr").diagonal()
    np.testing.assert_allclose(iou, rotref.skew_iou(boxes[:-1].numpy(), boxes[1:].numpy()), atol=1e-5)


def test_any_four_points_get_their_least_rectangle():
    shapely = pytest.importorskip("shapely")
    quads = np.random.default_rng(0).uniform(0, 100, (200, 8))
    boxes = convert(quads, "corners", "le90")
    hulls = shapely.multipoints(quads.reshape(-1, 4, 2))
    np.testing.assert_allclose(boxes[:, 2] * boxes[:, 3], shapely.area(shapely.oriented_envelope(hulls)))
    rectangles = shapely.polygons(convert(boxes, "le90", "corners").reshape(-1, 4, 2))
    assert shapely.contains(shapely.buffer(rectangles, 1e-9), hulls).all()


@pytest.mark.parametrize("target", RANGES)
def test_one_rectangle_for_every_order_and_dtype(target):
    """On a small grid, areas tie, corners coincide or line up, and squares and range ends are common."""
    rng = np.random.default_rng(0)
    grid = rng.integers(0, 6, (1500, 4, 2)) + 4000.0
    tenths = 300 + 7.3 * np.array([[[0, 1], [2, 0], [4, 1], [2, 2]], [[0, 0], [4, 0], [2, 5], [2, 5]]])
    quads = np.concatenate([grid, tenths])
    first = convert(quads.reshape(-1, 8), "corners", target)
    for order in ([1, 2, 3, 0], [3, 2, 1, 0], [2, 0, 3, 1]):
        other = quads[:, order].reshape(-1, 8)
        np.testing.assert_array_equal(convert(other, "corners", target), first)
        np.testing.assert_allclose(convert(other.astype(np.float32), "corners", target), first, atol=5e-4)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 40])
@pytest.mark.parametrize("kind", ["scattered", "grid", "far and thin"])
def test_rectangles_around_any_number_of_points(count, kind):
    shapely = pytest.importorskip("shapely")
    rng = np.random.default_rng(count)
    cloud = (
        rng.integers(0, 4, (500, count, 2)) * 1.0 if kind == "grid" else rng.uniform(0, 9, (500, count, 2))
    )
    origin = 0
    if kind == "far and thin":
        cloud, origin = cloud @ np.array([[3, 4], [-0.004, 0.003]]), 2.0**23
        cloud = (cloud + origin) - origin
    boxes = least_area_rectangles(torch.from_numpy(cloud + origin)).numpy() - [origin, origin, 0, 0, 0]
    least = shapely.area(shapely.oriented_envelope(shapely.multipoints(cloud)))
    np.testing.assert_allclose(boxes[:, 2] * boxes[:, 3], least, rtol=1e-7, atol=1e-9)
    outlines = shapely.convex_hull(
        shapely.multipoints(convert(boxes, "radians", "corners").reshape(-1, 4, 2))
    )
    assert shapely.distance(outlines[:, None], shapely.points(cloud)).max() < 1e-7


@pytest.mark.parametrize(("target", "dtype"), [("le90", torch.float32), ("xywhr", torch.float64)])
def test_the_kernel_and_pytorch_choose_the_same_rectangle(target, dtype, on):
    """Areas and lengths often tie on a small grid. Gradients are compared where nothing ties."""
    rng = np.random.default_rng(1)
    grid, scattered = rng.integers(0, 5, (3000, 8)) + 100.0, rng.uniform(0, 50, (100, 8))
    unfused, upstream = conventions._from_corners_in_pytorch, on.tensor(rng.normal(size=(100, 5)), dtype)
    if target not in RANGES:  # A first edge at 45° to the rectangle leaves the choice of w to rounding.
        edge = np.arctan2(grid[:, 3] - grid[:, 1], grid[:, 2] - grid[:, 0])
        grid = grid[np.abs(np.cos(2 * (edge - convert(grid, "corners", "le90")[:, 4]))) > 1e-6]
    quads = on.tensor(np.concatenate([scattered, grid]), dtype).requires_grad_()
    results = (
        map_rows(conventions.from_corners, unfused, quads, (target,), on.backend),
        unfused(quads, target),
    )
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(boxes[:100], quads, upstream)[0] for boxes in results]
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_corners_convert_under_transforms_and_to_second_order():
    quads = torch.rand(2, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 50

    def boxes(corners):
        return convert(corners, "corners", "le90")

    jacobian = torch.autograd.functional.jacobian(boxes, quads)
    torch.testing.assert_close(torch.func.jacrev(boxes)(quads), jacobian)
    torch.testing.assert_close(torch.autograd.functional.jacobian(boxes, quads, vectorize=True), jacobian)
    torch.testing.assert_close(torch.compile(boxes, fullgraph=True, backend="eager")(quads), boxes(quads))
    assert boxes(quads.to("meta")).shape == (2, 5)
    assert torch.autograd.gradgradcheck(boxes, quads.requires_grad_(), fast_mode=True)


def test_collinear_corners_have_exactly_no_height():
    box = convert(1000.1 + np.outer([0, 0.7, 0.2, 1], [3, 4]).ravel(), "corners", "le90")
    assert box[3] == 0
    np.testing.assert_allclose(box, [1001.6, 1002.1, 5, 0, math.atan2(4, 3)])


def test_gradients_of_any_four_points():
    quads = torch.rand(6, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 50
    assert torch.autograd.gradcheck(lambda x: convert(x, "corners", "le90"), quads.requires_grad_())
    point = torch.ones(8, requires_grad=True)
    convert(point, "corners", "le90").sum().backward()
    assert point.grad.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", ["radians", "opencv", "xywhr"])
def test_a_huge_angle_gives_the_same_box(source, dtype):
    angles = torch.tensor([1e3, 1e6, -3e7, 1e15, 1e30, -3e38], dtype=dtype).tolist()
    small = [math.atan2(math.sin(a), math.cos(a)) if source == "radians" else a % 360 for a in angles]
    boxes, same = (torch.tensor([[9, 7, 40, 10, a] for a in each], dtype=dtype) for each in (angles, small))
    for target in set(NAMES) - {source}:
        assert_same_boxes(points(convert(boxes, source, target), target), points(same, source), dtype)


@pytest.mark.parametrize("target", NAMES)
def test_shapes_types_and_degenerate_boxes(target):
    width = 8 if target == "corners" else 5
    assert convert(torch.empty(0, 8), "corners", target).shape == (0, width)
    assert convert(torch.ones(2, 3, 5).half(), "oc", target).shape == (2, 3, width)
    assert convert(torch.ones(5).half(), "oc", target).dtype == torch.float32
    assert isinstance(convert(np.ones((3, 8), int)[::-1], "corners", target), np.ndarray)
    assert convert(torch.zeros(8), "corners", target).isfinite().all()
    assert convert(torch.tensor([0, 0, 2, 1, math.nan]), "radians", target).isnan().any()


@pytest.mark.parametrize("target", NAMES)
def test_gradients_flow(target):
    boxes = torch.tensor([[1, 2, 8, 4, 2.0], [1, 2, 4, 8, -0.3]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: convert(x, "radians", target), boxes)
    assert torch.autograd.gradcheck(
        lambda x: convert(convert(x, "radians", "corners"), "corners", target), boxes
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(5), "le180", "oc"), ValueError, "source must be one of"),
        ((torch.ones(5), "oc", "degrees"), ValueError, "target must be one of"),
        ((torch.ones(5), "corners", "oc"), ValueError, r"boxes must have shape \(\.\.\., 8\)"),
        ((torch.ones(8), "oc", "corners"), ValueError, r"boxes must have shape \(\.\.\., 5\)"),
        (([1, 2, 3, 4, 5], "oc", "le90"), TypeError, "boxes"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        convert(*arguments)


def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/reference/conventions.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, names := {})
    torch.testing.assert_close(names["boxes"], torch.tensor([[50, 40, 30, 10, PI / 6]]))
    assert all(f"| `{name}` |" in page for name in NAMES)
