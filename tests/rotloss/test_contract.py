"""The library's contract, for every loss on every backend."""

import itertools
import math
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import rotloss
import rotref
from rotbench.losses.under_test import defaults
from tests.pairs import value_and_gradient
from tests.support import every_loss, pairs, recorded

# One for each kind of launch: rows alone, and rows with a sum over pixels.
each_launcher = pytest.mark.parametrize("name", ["kfiou", "eel"])


def rows(on, name, pred, target, **keywords):
    return value_and_gradient(on.loss(name), pred, target, reduction="none", **keywords)


@every_loss
def test_finite_on_hard_pairs(name, on):
    hard = recorded("hard_pairs")
    pred, target = (on.tensor([pair[key] for pair in hard]) for key in ("pred", "target"))
    for result in rows(on, name, torch.cat([pred, target]), torch.cat([target, pred])):
        assert result.isfinite().all()


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_finite_on_any_finite_numbers(name, dtype, on):
    most, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    sizes = on.tensor(
        [0, least / 8, least, least**0.5, 1e-7, 1, math.pi / 2, 300, 1e12, most**0.5, most], dtype
    )
    random = torch.Generator().manual_seed(0)
    shape = (2, 250 if "tsize" in defaults(name) else 4000, 5)
    signs = torch.randint(2, shape, generator=random).to(on.device) * 2 - 1
    pred, target = sizes[torch.randint(len(sizes), shape, generator=random)] * signs
    pred[::2, :2] = target[::2, :2]
    for result in rows(on, name, pred, target):
        assert result.isfinite().all()


@every_loss
def test_large_angles_count_up_to_1e9_and_stay_finite_beyond(name, on):
    pred, target = (x.detach() for x in pairs(8, device=on.device))
    pred[:, 4], target[:, 4] = on.tensor([1e3, -1e5, 1e7, -1e9, 1e15, 1e17, 1e30, 3e38]), 0.3
    value, gradient = rows(on, name, pred, target)
    assert value.isfinite().all()
    assert gradient.isfinite().all()
    expected = getattr(rotref, f"{name}_loss")(pred[:4].cpu().numpy(), target[:4].cpu().numpy())
    assert_close(value[:4].cpu(), torch.tensor(expected).float(), rtol=1e-4, atol=1e-4)


@every_loss
def test_nan_or_infinity_in_a_live_row_gives_nan(name, on):
    pred, target = (x.detach() for x in pairs(31, device=on.device))
    for row, (box, column, bad) in enumerate(
        itertools.product((pred, target), range(5), (math.nan, math.inf, -math.inf))
    ):
        box[row, column] = bad
    value, gradient = rows(on, name, pred, target)
    assert value[:30].isnan().all()
    assert gradient[:30].isnan().all()
    assert value[30].isfinite()
    assert gradient[30].isfinite().all()


@every_loss
def test_a_negative_side_counts_by_its_size(name, on):
    pred, target = pairs(device=on.device)
    flip = on.tensor([1, 1, -1, 1, 1])
    value, gradient = rows(on, name, pred, target)
    assert_close(rows(on, name, pred * flip, target * flip), (value, gradient * flip))


@pytest.mark.parametrize("name", ["l1", "modulated_5p", "modulated_8p", "skew_iou", "gwd", "kld", "kfiou"])
def test_a_collapsed_side_can_recover(name, on):
    pred, target = (
        on.tensor([[0, 0, 0, 4, 0.3]], torch.float64),
        on.tensor([[0, 0, 8, 5, 0.3]], torch.float64),
    )
    gradient = rows(on, name, pred, target)[1]
    assert gradient[0, 2] < 0
    assert_close(gradient, value_and_gradient(getattr(rotref, f"{name}_loss"), pred, target, xp=torch)[1])


@pytest.mark.parametrize("name", ["l1", "modulated_5p", "modulated_8p", "skew_iou", "gwd", "kld", "probiou"])
def test_a_perfect_match_is_at_rest(name, on):
    target = pairs(200, device=on.device)[1]
    value, gradient = rows(on, name, target, target)
    assert value.abs().max() < 1e-6
    assert not gradient.any()


@each_launcher
def test_reductions_and_weights(name, on):
    loss, (pred, target) = on.loss(name), pairs(device=on.device)
    value, gradient = rows(on, name, pred, target)
    wide = torch.rand(37, 5, generator=torch.Generator().manual_seed(0)).to(on.device)
    for weight, each in (
        (None, torch.ones_like(value)),
        (wide[:, 0], wide[:, 0]),
        (wide, wide.mean(1)),
        (wide[:, 0] > 0.5,) * 2,
    ):
        for keywords, divisor in (
            ({}, 37),
            ({"reduction": "sum"}, 1),
            ({"avg_factor": 3}, 3),
            ({"avg_factor": on.tensor(2.5)}, 2.5),
            ({"avg_factor": torch.tensor([4])}, 4),
        ):
            expected = (value * each).sum() / divisor, gradient * each[:, None] / divisor
            assert_close(value_and_gradient(loss, pred, target, weight=weight, **keywords), expected)
    assert_close(rows(on, name, pred, target, avg_factor=7)[0], value)


@each_launcher
def test_a_dead_row_adds_exactly_nothing(name, on):
    pred, target = (x.detach() for x in pairs(70, device=on.device))
    weight, anchor = torch.zeros_like(pred[:, 0]), target.clone()
    weight[[3, 69]] = 1
    live = weight > 0
    expected = rows(on, name, pred[live], target[live], anchor=anchor[live], weight=weight[live])
    pred[~live], target[~live], anchor[~live] = math.nan, math.inf, 0
    for got, wanted in zip(rows(on, name, pred, target, anchor=anchor, weight=weight), expected, strict=True):
        assert not got[~live].any()
        assert_close(got[live], wanted)
    value, gradient = value_and_gradient(on.loss(name), pred, target, weight=weight * 0, avg_factor=0)
    assert value == 0
    assert not gradient.any()


@each_launcher
def test_an_anchor_without_area_gives_nan(name, on):
    pred, target = pairs(3, device=on.device)
    anchor = on.tensor([[0, 0, 0, 4, 0], [0, 0, 4, -1, 0], [0, 0, 4, 4, 0]])
    assert rows(on, name, pred, target, anchor=anchor)[0].isnan().tolist() == [True, True, False]
    assert rows(on, "kld", pred, target, anchor=anchor)[0].isfinite().all()


@each_launcher
def test_any_leading_shape_and_strides(name, on):
    pred, target = pairs(36, device=on.device)
    value, gradient = rows(on, name, pred, target)
    layouts = {
        "batched": lambda x: x.view(2, 3, 6, *x.shape[1:]),
        "permuted": lambda x: x.view(4, 9, *x.shape[1:]).transpose(0, 1),
        "every other row": lambda x: x[1::2],
        "column-major": lambda x: x.t().contiguous().t(),
        "part of wider rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
        "expanded": lambda x: x[:1].expand(20, *x.shape[1:]),
        "one box": lambda x: x[7],
    }
    for layout in layouts.values():
        assert_close(rows(on, name, layout(pred), layout(target)), (layout(value), layout(gradient)))


@pytest.mark.parametrize("count", [1, 15, 16, 17, 1025, 140_001])
def test_every_row_counts_once(count, on):
    pred, target = pairs(count, torch.float64, on.device)
    expected = value_and_gradient(rotref.smooth_l1_loss, pred, target, xp=torch)
    assert_close(rows(on, "smooth_l1", pred, target), expected)
    assert_close(on.loss("smooth_l1")(pred, target), expected[0].mean())


@pytest.mark.parametrize("name", ["eel", "piou"])
@pytest.mark.parametrize("tsize", [8, 33, 512])
def test_any_tsize(name, tsize, on):
    pred, target = pairs(2, device=on.device)
    value, gradient = value_and_gradient(
        getattr(rotref, f"{name}_loss"), pred.double(), target.double(), tsize=tsize, xp=torch
    )
    got = rows(on, name, pred, target, tsize=tsize)
    assert_close(got[0].double(), value, rtol=1e-5, atol=1e-5)
    assert_close(got[1].double(), gradient, rtol=0, atol=2e-4 * gradient.abs().max().item())


@each_launcher
def test_nothing_has_a_mean_of_zero_that_is_attached(name, on):
    pred = torch.empty(0, 3, 5, device=on.device, requires_grad=True)
    loss = on.loss(name)(pred, pred.detach())
    loss.backward()
    assert loss == 0
    assert pred.grad.shape == pred.shape
    assert on.loss(name)(pred, pred.detach(), reduction="none").shape == (0, 3)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mixed", [False, True])
def test_half_precision_is_computed_in_float32(half, mixed, on):
    pred, target = pairs(device=on.device)
    pred, target = pred.to(half), target if mixed else target.to(half)
    value, gradient = rows(on, "kfiou", pred, target)
    expected = rows(on, "kfiou", pred.float(), target.float())
    assert_close((value, gradient), (expected[0], expected[1].to(half)))


def test_a_scaled_half_gradient_does_not_underflow(on):
    pred, target = pairs(device=on.device)
    scaled = value_and_gradient(
        lambda p: 2.0**24 * on.loss("kfiou")(p, target, avg_factor=2.0**24), pred.half()
    )[1]
    assert_close(scaled, rows(on, "kfiou", pred.half(), target)[1])


def test_upstream_gradients_and_a_retained_graph(on):
    pred, target = pairs(device=on.device)
    gradient = rows(on, "kfiou", pred, target)[1]
    for reduction, upstream in (("none", torch.arange(37.0, device=on.device)), ("sum", on.tensor(3))):
        loss = on.loss("kfiou")(pred[None], target[None], reduction=reduction)
        loss *= upstream
        for retain in (True, True, False):
            (got,) = torch.autograd.grad(loss.sum(), pred, retain_graph=retain)
            assert_close(got, gradient * upstream[..., None])
            got.zero_()


def test_the_last_backward_frees_the_gradient_and_a_further_one_raises(on):
    pred, target = pairs(device=on.device)
    decoded = pred * 1
    loss, held = on.loss("kfiou")(decoded, target), weakref.ref(decoded)
    del decoded
    loss.backward()
    assert held() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("dual", [0, 1])
@pytest.mark.parametrize("function", [rotloss.l1_loss, rotloss.skew_iou, rotloss.pairwise_skew_iou])
def test_forward_mode_raises(function, dual):
    boxes = [x.detach() for x in pairs()]
    with forward_ad.dual_level():
        boxes[dual] = forward_ad.make_dual(boxes[dual], boxes[0])
        with pytest.raises(NotImplementedError, match="forward mode"):
            function(*boxes)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_several_gradients_at_once(reduction):
    pred, target = pairs(3)
    jacobians = (
        torch.autograd.functional.jacobian(
            lambda boxes: rotloss.kld_loss(boxes, target, reduction=reduction), pred, vectorize=vectorize
        )
        for vectorize in (True, False)
    )
    assert_close(*jacobians)


def test_no_grad_gives_the_same_value(on):
    pred, target = pairs(device=on.device)
    with torch.no_grad():
        value = on.loss("eel")(pred, target.clone().requires_grad_(), reduction="none")
    assert not value.requires_grad
    assert_close(value, rows(on, "eel", pred, target)[0])


@pytest.mark.parametrize("widths", [(8, 8), (8, 5), (5, 8)])
def test_corners_and_boxes_mix(widths, on):
    boxes = pairs(dtype=torch.float64, device=on.device)
    given = [
        rotref.box_corners(box, torch) if width == 8 else box
        for box, width in zip(boxes, widths, strict=True)
    ]
    got = rows(on, "modulated_8p", *given)
    assert_close(got[0], rows(on, "modulated_8p", *boxes)[0])
    assert_close(got, value_and_gradient(rotref.modulated_8p_loss, *given, xp=torch))
    point = torch.zeros_like(given[1])
    assert_close(
        rows(on, "modulated_8p", given[0], point)[0], rotref.modulated_8p_loss(given[0], point, xp=torch)
    )


BOX = torch.ones(4, 5)
MISTAKES = [
    ("pred", {"pred": torch.ones(4, 4)}),
    ("pred", {"pred": [[1.0] * 5]}),
    ("target", {"target": torch.ones(3, 5)}),
    ("target", {"target": torch.ones(4, 8)}),
    ("target", {"target": BOX.to("meta")}),
    ("target.*detach", {"target": BOX.clone().requires_grad_()}),
    ("anchor.*detach", {"anchor": BOX.clone().requires_grad_()}),
    ("anchor", {"anchor": torch.ones(4, 4)}),
    ("weight", {"weight": torch.ones(4, 2)}),
    ("weight", {"weight": 2.0}),
    ("reduction", {"reduction": "average"}),
    ("avg_factor", {"reduction": "sum", "avg_factor": 2}),
    ("avg_factor", {"avg_factor": torch.ones(2)}),
    ("avg_factor", {"avg_factor": "2"}),
    ("backend", {"backend": "cuda"}),
    ("tsize", {"tsize": 7}),
    ("tsize", {"tsize": 513}),
    ("tsize", {"tsize": 50.5}),
    ("k", {"k": 0}),
    ("lam", {"lam": math.nan}),
    ("beta", {"beta": -1}),
]


@pytest.mark.parametrize(("named", "keywords"), MISTAKES)
def test_a_mistake_names_its_argument(named, keywords):
    with pytest.raises((TypeError, ValueError), match=f"^{named}"):
        rotloss.eel_loss(**{"pred": BOX, "target": BOX} | keywords)


@every_loss
def test_every_parameter_is_validated(name):
    for key in defaults(name):
        with pytest.raises((TypeError, ValueError), match=f"^{key}"):
            getattr(rotloss, f"{name}_loss")(BOX, BOX, **{key: "nonsense"})
