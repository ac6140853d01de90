"""The forms in which people write losses: reductions, further inputs, masks and several results."""

import functools
import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rotloss
from rotloss import FuseError, fuse
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.fusing import agrees, behaves_alike

PER_PAIR = {"reduction": "none"}


def distance(pred, target):
    return (pred - target).abs().sum(-1)


def moving_pairs(count=12, device="cpu"):
    pred, target = (x.to(device) for x in nearby_pairs(count))
    return pred.requires_grad_(), target


def accumulated(p, t):
    loss = torch.tensor(0.0)
    for column in range(2):
        loss += (p - t)[:, column].square().mean()
    loss *= 3
    return loss


REDUCING = {
    "mean": lambda p, t: distance(p, t).mean(),
    "scaled sum": lambda p, t: 5 * distance(p, t).sum() / len(p),
    "mean of all terms": lambda p, t: 1 - (p - t).T.square().mean() / 2,
    "two means": lambda p, t: F.smooth_l1_loss(p[:, :4], t[:, :4]) + 2 * F.mse_loss(p[:, 4], t[:, 4]),
    "sum plus constant": lambda p, t: distance(p, t).sum() + 1,
    "mean and sum": lambda p, t: distance(p, t).mean() + p[:, 4].sum(),
    "inverse": lambda p, t: 1 / distance(p, t).mean() + p[:, 4].mean().detach(),
    "root": lambda p, t: (p - t).square().mean().sqrt(),
    "by column": lambda p, t: (p - t).abs().mean(0),
    "largest": lambda p, t: distance(p, t).max(),
    "by count": lambda p, t: distance(p, t).sum() / (t[:, 4] > 0).sum().clamp(min=1),
    "concatenated": lambda p, t: torch.cat([p[:, :2] - t[:, :2], p[:, 2:4]]).abs().mean(),
    "product": lambda p, t: distance(p, t) @ t[:, 4],
    "cross entropy": lambda p, t: F.cross_entropy(p / 99, (t[:, 4] > 0).long(), ignore_index=2),
    "divergence": lambda p, t: F.kl_div((p / 99).log_softmax(1), (t / 99).softmax(1), reduction="batchmean"),
    "other totals": lambda p, t: (
        torch.dist(p, t) + F.nll_loss(p, t.argmin(1)) + (p[:, 4] > 0).count_nonzero()
    ),
    "accumulated": accumulated,
    "built-in": lambda p, t: rotloss.kld_loss(p, t) + rotloss.l1_loss(p, t, avg_factor=3),
    "nested": lambda p, t: 2 * fuse(distance)(p, t, weight=t[:, 4] > 0),
    "sum of selected": lambda p, t: p[:, 4][p[:, 4] > 0].sqrt().sum(),
    "mean of selected": lambda p, t: distance(p[t[:, 4] > 0], t[t[:, 4] > 0]).mean(),
    "built-in on selected": lambda p, t: rotloss.kld_loss(p[t[:, 4] > 0], t[t[:, 4] > 0]),
    "several": lambda p, t: (distance(p, t).mean(), {"iou": rotloss.skew_iou(p, t).detach().mean()}, 3),
    "constant": lambda p, t: p.new_zeros(()),
}


@pytest.mark.parametrize("function", REDUCING.values(), ids=REDUCING)
def test_a_function_that_reduces_keeps_its_meaning(function, on):
    fused = fuse(function)
    for count in (12, 1, 5):
        behaves_alike(fused, *moving_pairs(count, on.device), fused_only={"backend": on.backend})


def test_a_final_mean_is_taken_off_for_what_rotloss_has_to_apply():
    fused, (pred, target) = fuse(lambda p, t: 3 * distance(p, t).mean()), nearby_pairs(6)
    weight, values = torch.arange(6.0) % 3, 3 * distance(pred, target)
    assert_close(fused(pred, target, reduction="none"), values)
    assert_close(fused(pred, target, weight=weight, avg_factor=4), (weight * values).sum() / 4)
    assert_close(rotloss.cost_matrix(fused, pred, target).diagonal(), values)
    assert fused(pred[:0], target[:0], weight=weight[:0]) == 0


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("scaled sum", {"avg_factor": 3}), ("root", {"weight": torch.ones(6)}), ("largest", PER_PAIR)],
)
def test_what_cannot_be_applied_to_a_total_is_refused(name, keywords):
    with pytest.raises(FuseError, match=f"cannot apply {next(iter(keywords))}"):
        fuse(REDUCING[name])(*nearby_pairs(6), **keywords)


def test_a_total_is_refused_if_merging_the_leading_axes_could_change_it():
    pred, target = (x.view(2, 3, 5) for x in nearby_pairs(6))
    behaves_alike(fuse(REDUCING["mean"]), pred, target)
    for function in (
        REDUCING["scaled sum"],
        lambda p, t: distance(p, t).sum(-1).mean(),
        lambda p, t: distance(p[:, :2], t[:, :2]).sum(),
    ):
        with pytest.raises(FuseError, match="exactly one axis"):
            fuse(function)(pred, target)


def own_reductions(pred, target, reduction="mean"):
    errors = (pred - target).abs()
    if reduction == "positive":
        return errors.sum() / (target[:, 4] > -9).sum()
    return errors if reduction == "none" else getattr(errors, reduction)()


@pytest.mark.parametrize("keywords", [{}, {"reduction": "sum"}, {"reduction": "positive"}, PER_PAIR])
def test_a_function_with_a_reduction_parameter_reduces_in_its_own_way(keywords):
    behaves_alike(fuse(own_reductions), *moving_pairs(), **keywords)


def test_its_mean_is_over_all_terms_when_rotloss_has_to_reduce():
    fused, (pred, target) = fuse(own_reductions), nearby_pairs(6)
    expected = own_reductions(pred, target)
    assert_close(fused(pred.view(2, 3, 5), target.view(2, 3, 5)), expected)
    for weight in (torch.ones(6), torch.ones(6, 1), torch.ones(6, 5)):
        assert_close(fused(pred, target, weight=weight), expected)


def test_a_weight_is_refused_if_a_function_that_reduces_may_look_for_it_in_its_keywords():
    fused = fuse(lambda p, t, **options: (distance(p, t) * options.get("weight", 1) ** 2).mean())
    behaves_alike(fused, *moving_pairs(6))
    with pytest.raises(FuseError, match="give it a parameter weight"):
        fused(*moving_pairs(6), weight=torch.ones(6))


def weighted(function):
    """A decorator in the style of MMDetection's."""

    @functools.wraps(function)
    def wrapper(pred, target, weight=None, reduction="mean", avg_factor=None, **kwargs):
        values = function(pred, target, **kwargs) * (1 if weight is None else weight)
        return values if reduction == "none" else values.sum() / (avg_factor or len(values))

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        lambda p, t, weight, avg_factor: (distance(p, t) * weight**2).sum() / avg_factor,
        lambda p, t, weight, avg_factor: (distance(p, t) * weight).sum() / weight.sum() * avg_factor,
        lambda p, t, weight, avg_factor: (distance(p, t) * (weight / weight.max())).mean(),
        lambda p, t, weight, avg_factor: p[weight > 0].view(p[weight > 0].shape[0], 5, 1).sum() / avg_factor,
        weighted(lambda p, t, power=2: distance(p, t) ** power),
    ],
)
def test_weight_and_avg_factor_are_applied_once(function):
    fused = fuse(function)
    for count in (12, 5, 9):
        weight = torch.arange(float(count)) % 3
        behaves_alike(fused, *moving_pairs(count), weight=weight, avg_factor=count / 2)


def test_a_function_that_weights_its_values_still_gets_the_mean():
    (pred, target), weight = nearby_pairs(6), torch.arange(6.0)
    values = distance(pred, target)
    uses = fuse(lambda p, t, weight=None, avg_factor=None: distance(p, t) * weight)
    ignores = fuse(lambda p, t, weight=None, avg_factor=None: distance(p, t))
    divides = fuse(lambda p, t, weight=None, avg_factor=1: distance(p, t) * weight / avg_factor)
    for fused in (uses, ignores, divides):
        assert_close(fused(pred, target), values.mean())
        assert_close(fused(pred, target, weight=weight, avg_factor=4), (values * weight).sum() / 4)


@pytest.mark.parametrize("count", [1, 3, 12])
def test_further_inputs_stay_positional_and_get_gradients(count, on):
    def graded(pred, target, quality, labels, gains, *, kept):
        return torch.where(kept, distance(pred, target) * quality * gains[labels], 0)

    pred, target = moving_pairs(count, on.device)
    quality, gains = (torch.linspace(1, 2, n, device=on.device).requires_grad_() for n in (count, 3))
    labels = torch.arange(count, device=on.device) % 3
    arguments = (pred, target.requires_grad_(), quality, labels, gains)
    behaves_alike(fuse(graded), *arguments, kept=labels < 2, fused_only=PER_PAIR | {"backend": on.backend})


def test_an_integer_that_the_kernel_would_round_is_refused():
    fused, ids = fuse(lambda p, t, ids: distance(p, t) * (ids % 2)), torch.arange(2**24 - 6, 2**24 + 1)
    behaves_alike(fused, *moving_pairs(7), ids, fused_only=PER_PAIR)
    with pytest.raises(FuseError, match="would round"):
        fused(*moving_pairs(7), ids + 1)


def test_labels_as_the_target_keep_their_type():
    pred, target = moving_pairs()
    behaves_alike(fuse(torch.nn.CrossEntropyLoss()), pred / 50, target.argmin(1))
    fused = fuse(lambda p, t: torch.where(t, p, 0).sum(1))
    behaves_alike(fused, pred, target > 9, fused_only=PER_PAIR)


def test_a_further_input_in_float64_keeps_its_digits():
    fused, times = fuse(lambda p, t, times: distance(p, t) * (times - 1e9)), 1e9 + torch.arange(5.0).double()
    behaves_alike(fused, *moving_pairs(5), times, fused_only=PER_PAIR)


def test_a_keyword_may_be_named_like_a_box():
    fused = fuse(lambda boxes, labels, *, pred=1: pred * distance(boxes, labels))
    assert_close(fused(*nearby_pairs(5), pred=2), 2 * distance(*nearby_pairs(5)).mean())


def test_a_weight_or_a_divisor_that_requires_a_gradient_gets_it():
    weight, divisor = torch.arange(1.0, 13).requires_grad_(), torch.tensor(3.0, requires_grad=True)
    pred, target = moving_pairs()
    value = fuse(distance)(pred, target, weight=weight, avg_factor=divisor)
    expected = (distance(pred, target) * weight).sum() / divisor
    assert_close(*(torch.autograd.grad(x, (pred, weight, divisor)) for x in (value, expected)))


@pytest.mark.parametrize(
    ("shapes", "function"),
    [
        (((6,), (5,)), lambda p, t: (torch.atan2(p[:, 5], p[:, 4]) - t[:, 4]).square()),
        (((7,), (7,)), lambda p, t: 1 - rotloss.skew_iou_3d(p + 1, t + 1)),
        (((4, 2), (4, 2)), lambda p, t: torch.cdist(p, t).amin(2).mean(1)),
        (((18,), ()), lambda p, t: F.cross_entropy(p, (t.detach() * 18).long(), reduction="none")),
    ],
)
def test_boxes_of_any_width(shapes, function):
    generator = torch.Generator().manual_seed(0)
    pred, target = (torch.rand(9, *shape, generator=generator).requires_grad_() for shape in shapes)
    behaves_alike(fuse(function), pred, target, fused_only=PER_PAIR)


def test_boxes_may_be_tuples():
    pred, target = ((x[:, :2], x[:, 2:4].diag_embed()) for x in moving_pairs())
    pred = namedtuple("Gaussian", "mean covariance")(*pred)
    fused = fuse(lambda p, t: distance(p.mean, t[0]) + (p[1] @ t[1]).det().log())
    behaves_alike(fused, pred, target, fused_only=PER_PAIR)


GAIN = torch.nn.Parameter(torch.tensor(2.0))


def masked(p, t):
    gap = p - t
    far, right = gap > 1, gap[:, 0] > 0
    gap[far] = GAIN * (gap[far] - 1).sqrt()  # This is NaN for the items that are not selected.
    gap[right, 1:3] += gap[right][:, :1].log() * t[right, 2:4]
    gap[~far] = gap[~far] * 3
    gap[right, 4] = 7
    return gap.sum(1)


def test_items_that_a_mask_selects_can_be_changed(on):
    fused, options = fuse(masked), PER_PAIR | {"backend": on.backend}
    for count in (12, 5):
        behaves_alike(fused, *moving_pairs(count, on.device), learnable=[GAIN], fused_only=options)


def terms(p, t):
    return (p - t).abs()


def test_several_terms_per_pair_add_up(on):
    fused, (pred, target) = fuse(terms), moving_pairs(device=on.device)
    behaves_alike(fused, pred, target, fused_only=PER_PAIR | {"backend": on.backend})
    for weight in (torch.arange(12.0) % 3, torch.arange(60.0).view(12, 5) % 7):
        weight = weight.to(on.device)
        got = value_and_gradient(fused, pred, target, weight=weight, backend=on.backend)
        assert_close(
            got, value_and_gradient(lambda p, w=weight: (terms(p, target) * w.view(12, -1)).sum() / 12, pred)
        )


def test_a_cost_matrix_adds_up_the_terms_of_a_pair():
    pred, target = nearby_pairs(4)
    assert_close(rotloss.cost_matrix(fuse(terms), pred, target[:3]), distance(pred[:, None], target[:3]))


def test_each_of_several_results_is_weighted_and_reduced(on):
    fused = fuse(lambda p, t: (distance(p, t), terms(p, t)[:, :2], p[:, 4].sqrt(), p[:, 4] > 0))
    pred, target = moving_pairs(device=on.device)
    weight = torch.arange(12.0, device=on.device) % 3
    dirty = torch.where(weight[:, None] == 0, math.nan, pred)
    first, second, _, count = fused(dirty, target, weight=weight, reduction="sum", backend=on.backend)
    expected = (distance(pred, target) + terms(pred, target)[:, :2].sum(1)) @ weight
    assert_close((first + second, count), (expected, (weight * (pred[:, 4] > 0)).sum()))
    # The third result is NaN in some rows, but it is not used.
    assert_close(torch.autograd.grad(first + second, pred), torch.autograd.grad(expected, pred))


def test_a_smooth_label_over_angle_bins():
    def binned(pred, target, bins):
        centres = torch.arange(bins) * math.pi / bins
        own, goal = (4 * torch.cos(2 * (x[:, 4:] - centres)) for x in (pred, target))
        return -(own.log_softmax(1) * goal.softmax(1)).sum(1)

    agrees(fuse(binned), *nearby_pairs(5), bins=30)
