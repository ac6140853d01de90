"""Every launcher takes any kernel: any widths, any number of parameters, symmetric or not."""

import pytest
import torch
from torch.testing import assert_close

import rotloss
from rotloss.backends import launcher
from rotloss.formula import op
from rotloss.formula.elementary import total
from rotloss.formula.elementwise import Variant
from rotloss.formula.kernel import Kernel
from rotloss.losses.eel import eel
from rotloss.losses.piou import piou
from tests.pairs import value_and_gradient
from tests.support import pairs

PARAMETERS = (0.1, -2.0, 1.0, 16.0, 1 / 3, 0.0, 7.5)


def lopsided(a, b, anchor, *parameters):
    """Every number counts, each in its own way. It runs on tensors too."""
    terms = [x * x * (i + 1) * b[i % len(b)] for i, x in enumerate(a)]
    terms += [y * (j + 2) for j, y in enumerate(b)]
    return total(terms + [p * a[i % len(a)] for i, p in enumerate(parameters)])


def expected(a, b):
    return lopsided(a.unbind(-1), b.unbind(-1), None, *PARAMETERS)


def random(on, *shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).to(on.device)


@pytest.mark.parametrize(
    ("widths", "dtype"), [((9, 7), "float64"), ((1, 17), "float32"), ((17, 2), "float32")]
)
def test_elementwise(widths, dtype, on):
    a, b = (random(on, 70, width, dtype=getattr(torch, dtype)) for width in widths)
    variant = Variant(Kernel(lopsided, dtype, widths, len(PARAMETERS)), 0, 0, True)
    got = launcher(on.backend, "elementwise")(variant, PARAMETERS, (a, b, None, None), None)
    assert_close(got, (expected(a, b), value_and_gradient(expected, a, b)[1]))


@pytest.mark.parametrize(("rows", "columns"), [(70, 3), (3, 70), (33, 65), (1, 1)])
def test_pairwise_keeps_its_arguments_apart(rows, columns, on):
    a, b = random(on, rows, 9), random(on, columns, 7)
    got = launcher(on.backend, "pairwise")(Kernel(lopsided, "float64", (9, 7), 7), PARAMETERS, a, b)
    assert_close(got, expected(a[:, None], b), rtol=1e-13, atol=1e-13)


def test_nms_of_an_asymmetric_measure_without_a_prefilter(on):
    boxes, threshold = random(on, 90, 7), 44.0
    clashes, kept = (expected(boxes[:, None], boxes) > threshold).tolist(), []
    for box in range(len(boxes)):
        if not any(clashes[winner][box] for winner in kept):
            kept.append(box)
    ranked = torch.nn.functional.pad(boxes, (0, 1))
    got = launcher(on.backend, "nms")(
        Kernel(lopsided, "float64", (7, 7), 7), (threshold, *PARAMETERS), ranked
    )
    assert 2 < len(kept) < 88
    assert got.nonzero().flatten().tolist() == kept


@pytest.mark.parametrize("number", [0.3, 1.0, 16.0, -1e-300, 1.7e308])
def test_a_float64_parameter_arrives_exactly(number, on):
    kernel, ones = Kernel(scaled, "float64", (1, 1), 1), random(on, 1, 1) ** 0
    assert launcher(on.backend, "pairwise")(kernel, (number,), ones, ones).item() == number


def scaled(a, b, anchor, factor):
    return a[0] * b[0] * factor


def two_grids(pred, target, anchor, tsize, k):
    lam, beta = (op.constant(x, k.dtype) for x in (1e-3, 1 / 9))
    return eel(pred, target, None, tsize, k, lam, beta) + piou(pred, target, None, tsize + 11, k)


def test_two_sums_over_pixels_share_their_loops(on):
    pred, target = pairs(5, device=on.device)
    variant = Variant(Kernel(two_grids, "float32", parameters=2), 0, 0, True)
    got = launcher(on.backend, "elementwise")(
        variant, (20.0, 10.0), (pred.detach(), target, None, None), None
    )
    apart = (
        value_and_gradient(on.loss(name), pred, target, tsize=tsize, reduction="none")
        for name, tsize in (("eel", 20), ("piou", 31))
    )
    assert_close(got, tuple(a + b for a, b in zip(*apart, strict=True)))


def lazily_negated(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("name", ["pred", "target", "anchor", "weight", "avg_factor"])
def test_a_lazily_negated_view(name, on):
    pred, target = (x.detach() for x in pairs(9, device=on.device))
    given = {"pred": pred, "target": target, "anchor": target, "weight": pred[:, 2], "avg_factor": pred[0, 2]}
    assert_close(on.loss("l1")(**given | {name: lazily_negated(given[name])}), on.loss("l1")(**given))


def test_lazily_negated_geometry(on):
    a, b = (x.detach() for x in pairs(9, device=on.device))
    for function in (rotloss.pairwise_skew_iou, lambda a, b, **more: rotloss.nms(a, b[:, 0], 0.1, **more)):
        got = (
            function(lazily_negated(a), b, backend=on.backend),
            function(a, lazily_negated(b), backend=on.backend),
        )
        assert_close(got, (function(a, b, backend=on.backend),) * 2)


@pytest.mark.parametrize("strides", [(1, 1 << 29), (1 << 30, 1)])
def test_offsets_past_31_bits(strides, on):
    pred, target = (x.detach().half() for x in pairs(3, device=on.device))
    far = pred.new_empty_strided((3, 5), strides).copy_(pred)  # only the pages that are written take memory
    assert_close(on.loss("l1")(far, target), on.loss("l1")(pred, target))
