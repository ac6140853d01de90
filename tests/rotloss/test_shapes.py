"""Quadrilaterals, IoF and 3D boxes."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rotloss
import rotref
from rotbench.boxes.shapes import (
    QUAD_FAMILIES,
    RECTANGLE_FAMILIES,
    SOLID_FAMILIES,
    quad_family,
    rectangle_family,
    solid_family,
)
from rotref.iou import clipped_iou
from tests.pairs import Calling
from tests.support import recorded

FAMILIES = {
    5: (rectangle_family, RECTANGLE_FAMILIES),
    7: (solid_family, SOLID_FAMILIES),
    8: (quad_family, QUAD_FAMILIES),
}
KINDS = {
    "quadrilaterals": (8, "iou"),
    "IoF": (5, "iof"),
    "IoF of quadrilaterals": (8, "iof"),
    "3D": (7, "iou"),
}
every_kind = pytest.mark.parametrize(("width", "mode"), KINDS.values(), ids=KINDS)


def functions(package, width, mode, **keywords):
    """Row by row, and N×M."""
    names = [f"{name}_3d" if width == 7 else name for name in ("skew_iou", "pairwise_skew_iou")]
    keywords |= {} if width == 7 else {"mode": mode}
    return [partial(getattr(package, name), **keywords) for name in names]


def both_ways(width, mode, on):
    """Row by row, and on a matrix's diagonal, where quadrilaterals are computed in float32."""
    rows, matrix = functions(rotloss, width, mode, backend=on.backend)
    return rows, lambda a, b: matrix(a, b).diagonal()


def gradients(function, a, b):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    values = function(a, b)
    weights = torch.arange(values.numel(), device=a.device).view(values.shape) % 3 / 2 - 0.25
    return torch.autograd.grad((values * weights).sum(), (a, b))


@pytest.mark.parametrize(
    ("case", "width", "mode"), [("iof", 5, "iof"), ("iou3d", 7, "iou"), ("quad-iou", 8, "iou")]
)
def test_known_values(case, width, mode, on):
    a, b, expected = (recorded("geometry")[case][key] for key in ("a", "b", mode))
    np.testing.assert_allclose(functions(rotref, width, mode)[0](a, b), expected, atol=1e-11)
    got = functions(rotloss, width, mode, backend=on.backend)[0](on.tensor(a), on.tensor(b))
    assert_close(got, on.tensor(expected), atol=1e-6, rtol=0)


@every_kind
def test_every_family_in_float32(width, mode, on):
    family, names = FAMILIES[width]
    a, b = np.concatenate([family(name, 70, 1, np.float32) for name in names], axis=1)
    (rows, matrix), (true_rows, true_matrix) = (
        functions(rotloss, width, mode, backend=on.backend),
        functions(rotref, width, mode),
    )
    got = rows(on.tensor(a), on.tensor(b)).cpu()
    np.testing.assert_allclose(got, true_rows(a, b), atol=1e-5, rtol=0)
    assert 0 == got.min() < got.max() == 1
    for few, many in ((a[::17], b[::17]), (a[::17], b[:51:17])):
        got = matrix(on.tensor(few), on.tensor(many)).cpu()
        np.testing.assert_allclose(got, true_matrix(few, many), atol=1e-5, rtol=0)


@pytest.mark.parametrize("aspect", [1e4, 1e6])
def test_slivers_in_float32(aspect, on):
    a, b = quad_family("thin", 200, 2, np.float32, aspect)
    got = both_ways(8, "iou", on)[1](on.tensor(a), on.tensor(b)).cpu()
    np.testing.assert_allclose(got, rotref.skew_iou(a, b), atol=1e-5, rtol=0)


@every_kind
def test_identical_shapes_give_1_and_disjoint_ones_0_with_no_gradient(width, mode, on):
    for name, expected in (("identical", 1), ("disjoint", 0)):
        a, b = map(on.tensor, FAMILIES[width][0](name, 200))
        for function in both_ways(width, mode, on):
            assert (function(a, b) == expected).all()
            assert not any(gradient.any() for gradient in gradients(function, a, b))


@every_kind
def test_gradients_of_both_arguments(width, mode, on):
    names = ("ordinary", "dented", "self-crossing") if width == 8 else ("ordinary", "contained")
    a, b = map(on.tensor, np.concatenate([FAMILIES[width][0](name, 10) for name in names], axis=1))
    rows, matrix = functions(rotloss, width, mode, backend=on.backend)

    def reference(a, b):
        return clipped_iou(a.double(), b.double(), mode, xp=torch)

    def reference_matrix(a, b):
        return reference(a[:, None].expand(-1, len(b), -1), b.expand(len(a), -1, -1))

    assert_close(gradients(rows, a, b), gradients(reference, a, b), atol=1e-6, rtol=1e-4)
    assert_close(gradients(matrix, a, b[1:]), gradients(reference_matrix, a, b[1:]), atol=1e-6, rtol=1e-4)


def test_an_edge_along_the_other_diagonal_is_no_kink(on):
    target = on.tensor([[0, 0, 8, 0, 8, 8, 0, 8]] * 2)
    pred = on.tensor([[1, 1, 9, 9, 3, 11, -2, 4], [7, 1, -1, 9, -3, 2, 1, -2]]).requires_grad_()
    got = torch.autograd.grad(rotloss.skew_iou(pred, target, backend=on.backend).sum(), pred)[0]
    steps, (a, b) = 1e-5 * np.eye(8)[:, None], (x.detach().double().cpu().numpy() for x in (pred, target))
    expected = (rotref.skew_iou(a + steps, b) - rotref.skew_iou(a - steps, b)).T / 2e-5
    np.testing.assert_allclose(got.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("corners", "areas"),
    [
        ([(0, 0), (6, 0), (5, 4), (1, 3)], {17.5}),  # a crossing order counts as the hull
        ([(0, 0), (6, 0), (0, 6), (1, 2)], {12, 15, 9}),  # each order has another dent
        ([(0, 0), (6, 0), (3, 0), (2, 4)], {12}),  # an edge that doubles back counts as crossing
        ([(0, 0), (0, 0), (6, 0), (2, 4)], {12}),
        ([(0, 0), (1, 1), (2, 2), (5, 5)], {0}),
    ],
)
def test_the_shape_that_corners_stand_for(corners, areas, on):
    listings = on.tensor(list(itertools.permutations(corners))).flatten(1)
    around = on.tensor([[-2, -2, 8, -2, 8, 8, -2, 8]] * 24)
    for a, b in ((listings, around), (around, listings)):
        got = 100 * rotloss.skew_iou(a, b, backend=on.backend)
        assert {round(area, 3) for area in got.tolist()} == areas


def test_rectangles_against_corners(on):
    boxes, others = rectangle_family("far from the origin", 40, dtype=np.float32)
    quads = rotref.box_corners(others).astype(np.float32)
    a, b = on.tensor(boxes), on.tensor(quads)
    got = rotloss.pairwise_skew_iou(b, a, backend=on.backend).cpu()
    np.testing.assert_allclose(got, rotref.pairwise_skew_iou(quads, boxes), atol=1e-5, rtol=0)
    expected = gradients(lambda a, b: clipped_iou(a.double(), b.double(), xp=torch), a, b)
    assert_close(
        gradients(partial(rotloss.skew_iou, backend=on.backend), a, b), expected, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("mode", ["linear", "square", "log"])
def test_the_loss_takes_corners(mode, on):
    pred, target = (on.tensor(x) for x in quad_family("ordinary", 30))
    got = on.loss("skew_iou")(pred.requires_grad_(), target, mode=mode)
    expected = rotref.skew_iou_loss(pred.double(), target.double(), mode=mode, xp=torch).mean()
    assert_close(got, expected.float())
    assert_close(torch.autograd.grad(got, pred), torch.autograd.grad(expected, pred), atol=1e-7, rtol=1e-4)


@every_kind
def test_extreme_numbers_give_finite_results(width, mode, on):
    rng = np.random.default_rng(0)
    sizes = rng.choice([0, 1e-44, 1e-30, 1e-10, 1, 1e10, 1e30, 3e38], (2, 250, width))
    sizes[:, :150] = sizes[:, :150, :1]
    a, b = map(on.tensor, sizes * rng.uniform(-1, 1, sizes.shape))
    rows, matrix = functions(rotloss, width, mode, backend=on.backend)
    for values in (rows(a, b), matrix(a, b)):
        assert 0 <= values.min() <= values.max() <= 1
    assert all(gradient.isfinite().all() for gradient in gradients(rows, a, b))


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_the_unit_of_length_does_not_matter(scale, on):
    a, b = map(on.tensor, quad_family("dented", 50))
    for iou in both_ways(8, "iou", on):
        assert_close(iou(a * scale, b * scale), iou(a, b), atol=1e-6, rtol=0)


@every_kind
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_gives_nan_wherever_it_stands(bad, width, mode, on):
    a, b = map(on.tensor, FAMILIES[width][0]("disjoint", width + 1))
    a[range(width), range(width)] = bad
    rows, matrix = functions(rotloss, width, mode, backend=on.backend)
    expected = torch.arange(width + 1, device=on.device) < width
    assert_close(rows(a, b).isnan(), expected)
    assert_close(matrix(b, a).isnan(), expected.expand(width + 1, -1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rotloss.skew_iou(x(5), x(5), "giou"), "^mode must be one of iou, iof"),
        (lambda x: rotloss.skew_iou(x(7), x(5)), r"^a must have shape \(..., 5\) or \(..., 8\)"),
        (lambda x: rotloss.pairwise_skew_iou_3d(x(7), x(5)), r"^b must have shape \(..., 7\)"),
        (lambda x: rotloss.pairwise_skew_iou(x(8)[0], x(8)), r"^a must have shape \(N, "),
        (lambda x: rotloss.skew_iou_loss(x(5), x(8), mode="giou"), "corners take 'linear'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda width: torch.ones(3, width))


RECORDERS = {
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "jit": torch.jit.trace,
    "fx": lambda module, inputs: make_fx(module)(*inputs),
    "compile": lambda module, inputs: torch.compile(module, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("pairwise", [False, True])
def test_a_program_gives_gradients_that_its_example_did_not_need(pairwise, recorder):
    torch._dynamo.reset()
    function = functions(rotloss, 5, "iof")[pairwise]
    example, other = (tuple(map(torch.tensor, rectangle_family("ordinary", 9, s, "float32"))) for s in (0, 1))
    with torch.no_grad():
        program = RECORDERS[recorder](Calling(function), example)
    assert_close(gradients(program, *other), gradients(function, *other))


def test_the_matrix_may_be_changed_in_place_and_has_no_second_derivative():
    a, b = (torch.tensor(x, requires_grad=True) for x in rectangle_family("ordinary", 9, dtype="float32"))
    (gradient,) = torch.autograd.grad(rotloss.pairwise_skew_iou(a, b).mul_(2).sum(), a, create_graph=True)
    assert_close(gradient, 2 * torch.autograd.grad(rotloss.pairwise_skew_iou(a, b).sum(), a)[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()
