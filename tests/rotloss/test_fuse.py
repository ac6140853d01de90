"""A fused function is a loss like the others, computes what the function does, or is refused."""

import copy
import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rotloss
from rotloss import FuseError, fuse, nn
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.fusing import agrees, counting_kernels


@fuse
def scaled(pred, target, anchor=None, alpha=3.0, beta=0.5, root=False):
    """Smooth-L1 in units of the anchor."""
    errors = F.smooth_l1_loss(pred, target, beta=beta, reduction="none").sum(-1)
    errors = errors if anchor is None else errors / anchor[:, 2]
    errors = errors.sqrt() if root else errors
    return (errors + 1) ** (1 / alpha) if alpha >= 1 else errors.clamp(max=alpha * 100)


def plain(pred, target):
    return (pred - target).square().sum(-1, keepdim=True)


def test_it_has_the_common_signature():
    common = list(inspect.signature(rotloss.kld_loss).parameters)[:7]
    assert list(inspect.signature(scaled).parameters) == [*common, "alpha", "beta", "root"]
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Smooth-L1 in units of the anchor.")
    assert fuse(scaled) is scaled
    with pytest.raises(TypeError, match=r"no parameter 'gamma'.*alpha, beta, root"):
        scaled(*nearby_pairs(2), gamma=1)


def test_weights_dead_rows_and_bad_rows(on):
    pred, target = (x.to(on.device) for x in nearby_pairs(20))
    weight = torch.arange(20.0, device=on.device) % 3
    value, gradient = value_and_gradient(scaled.__wrapped__, pred, target, anchor=target)
    pred[weight == 0] = math.nan
    call = partial(scaled, anchor=target.view(4, 5, 5), weight=weight.view(4, 5), backend=on.backend)
    got = value_and_gradient(lambda p: call(p.view(4, 5, 5), target.view(4, 5, 5), avg_factor=7), pred)
    assert_close(got, ((value * weight).sum() / 7, gradient * weight[:, None] / 7))
    pred[1, 4] = math.inf
    values = call(pred.view(4, 5, 5), target.view(4, 5, 5), reduction="none")
    assert values.isnan().nonzero().tolist() == [[0, 1]]
    assert scaled(pred[:0], target[:0]) == 0


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_first_call_may_come_in_any_mode(context):
    def product(pred, target, unit):
        return (pred[:, None, :2] @ target[:, :2, None]).flatten() / unit

    fused, (pred, target) = fuse(product), nearby_pairs(9)
    with context():
        value = fused(pred.bfloat16(), target, reduction="none", unit=2.0)
    assert_close(value, product(pred.bfloat16().float(), target, 2.0))
    agrees(fused, pred, target, unit=2.0)


def test_numbers_that_change_share_one_kernel(on):
    pred, target = (x.to(on.device) for x in nearby_pairs(20))
    for keywords in ({"alpha": 2.5, "beta": 0.3}, {"alpha": 3.5, "beta": 0.4}):
        agrees(scaled, pred, target, on.backend, **keywords)
    with counting_kernels() as kernels:
        for keywords in ({}, {"alpha": 1.0}, {"alpha": 7, "beta": 0.1}, {"beta": 2.0}):
            agrees(scaled, pred, target, on.backend, **keywords)
    assert not kernels
    for keywords in ({"alpha": 0.03}, {"beta": 0.0}):  # The function branches on alpha.
        agrees(scaled, pred, target, on.backend, **keywords)


def assigned(p, x):
    values = p.clone()
    values[:, 1] = x
    return (values * p).sum(1)


NUMBER_USES = {
    "factor": lambda p, x: x * p[:, 0] + math.log(x),
    "exponent": lambda p, x: p[:, 2] ** (x / 8) + x ** p[:, 4],
    "bound": lambda p, x: p[:, 4].clamp(min=-x / 9, max=x) + torch.where(p[:, 4] > x / 9, x, p[:, 4]),
    "list": lambda p, x: (p * p.new_tensor([1, 1, x, 1, x + 1])).sum(1) * torch.tensor(x).sqrt(),
    "filled": lambda p, x: torch.full_like(p[:, 0], x) * torch.full((len(p),), x) * p[:, 0],
    "assigned": assigned,
    "mask": lambda p, x: (p[:, 4] > 0) * x * p[:, 0],
    "tensor": lambda p, x: p[:, 0] * torch.from_numpy(torch.Tensor([x]).numpy()),
    "built-in": lambda p, x: rotloss.kld_loss(p, p.detach() + 1, tau=x, reduction="none"),
}


@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize("use", NUMBER_USES)
def test_a_number_is_traced_again_only_when_it_first_changes(use, kind):
    fused, pairs = fuse(lambda pred, target, x: NUMBER_USES[use](pred, x)), nearby_pairs(7)
    with counting_kernels() as kernels:
        for step in range(2, 7):
            agrees(fused, *pairs, x=kind(step * 1.3))
    assert len(kernels) <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda p, t, x: torch.logit(p[:, 4], x / 20),
        lambda p, t, x: (p - t).norm(p=x, dim=1),
        lambda p, t, x: sum(p[:, i] for i in range(int(x))),
        lambda p, t, x: F.smooth_l1_loss(p, t, beta=torch.Tensor([x])[0], reduction="none").sum(1),
    ],
)
def test_a_number_that_cannot_be_a_parameter_is_followed(function):
    fused = fuse(function)
    for x in (1.5, 2.5, 3.5, 1.5):
        agrees(fused, *nearby_pairs(7), x=x)


def test_constants_and_buffers_of_the_cpu_serve_any_device(on):
    gains = torch.arange(1.0, 6)

    def loss(pred, target):
        out = torch.zeros(len(pred))
        out += ((pred - target) * gains * torch.tensor([1, 1, 1, 1, 2])).square().sum(1)
        return out

    fused, pairs = fuse(loss), nearby_pairs(7)
    got = value_and_gradient(fused, *(x.to(on.device) for x in pairs), reduction="none", backend=on.backend)
    assert_close(got, value_and_gradient(loss, *pairs), check_device=False)


def test_a_slice_taken_without_gradient_gets_none():
    def relative(pred, target):
        with torch.no_grad():
            sides = pred[:, 2:4]
        return (pred[:, 0] - target[:, 0]).abs() / sides[:, 0] + (2 * sides).sum(1)

    agrees(fuse(relative), *nearby_pairs(5))


def test_a_function_may_take_a_gradient_itself():
    fused = fuse(lambda p, t: torch.autograd.grad(p.square().sum(), p, create_graph=True)[0][:, 0])
    agrees(fused, *nearby_pairs(5))


def test_a_zero_keeps_its_sign():
    def bearings(pred, target):
        rise, run = pred[:, 1] - target[:, 1], -pred[:, 2]
        return sum(2**i * torch.atan2(y, run) for i, y in enumerate([-rise, 0 - rise, -rise + 0]))

    target = nearby_pairs(5)[1]
    agrees(fuse(bearings), target, target)


def test_a_constant_zero_keeps_its_sign(on):
    def bearings(pred, target, zero):
        run = -pred[:, 2]
        return torch.atan2(torch.full_like(run, zero), run) + 2 * torch.atan2(torch.zeros_like(run), run)

    fused = fuse(bearings)
    for zero in (0.0, -0.0):
        agrees(fused, *(x.to(on.device) for x in nearby_pairs(3)), on.backend, zero=zero)


def test_the_function_s_own_autocast_is_refused_and_the_caller_s_has_no_effect():
    def product(pred, target, enabled):
        with torch.autocast("cpu", enabled=enabled):
            return pred[:, 2] @ target[:, 2]

    pred, target = nearby_pairs(5)
    with torch.autocast("cpu"):
        values = fuse(product)(pred, target, False), fuse(lambda p, t: p[:, 2] @ t[:, 2])(pred, target)
    assert_close(values, (product(pred, target, False),) * 2)
    with pytest.raises(FuseError, match="autocast"):
        fuse(product)(pred, target, True)


def test_the_type_of_an_argument_equals_tensor():
    fused = fuse(lambda p, t: p[:, 0] if type(p) == torch.Tensor else p[:, 1])  # noqa: E721
    agrees(fused, *nearby_pairs(5))


def test_squeezing_a_single_pair_is_refused_only_where_it_matters():
    pred, target = nearby_pairs(3)
    agrees(fuse(lambda p, t: p[:, :1].squeeze() * t[:, :1].squeeze(-1).dim()), pred[:1], target[:1])
    for function in (lambda p, t: p[:, 0] * p[:, :1].squeeze().dim(), lambda p, t: p.squeeze().mean(0).sum()):
        fused = fuse(function)
        assert_close(fused(pred, target), function(pred, target).mean())
        with pytest.raises(FuseError, match=r"squeeze\(-1\)"):
            fused(pred[:1], target[:1])


@pytest.mark.parametrize(
    "function",
    [
        lambda p, labels: (p * F.one_hot(labels, 5)).sum(1),
        lambda p, labels: p.scatter(1, labels[:, None], 1.0).sum(1),
    ],
)
def test_a_label_out_of_range_gives_nan(function):
    pred, labels = nearby_pairs(4)[0], torch.tensor([0, 4, 5, -1])
    fused = fuse(function)
    fused(pred[:2], labels[:2])  # The first call also runs in PyTorch, which would raise an error.
    values = fused(pred, labels, reduction="none")
    assert_close(values[:2], function(pred[:2], labels[:2]))
    assert values[2:].isnan().all()


def test_a_fallback_for_singular_matrices_is_refused():
    def inverse(pred, target):
        with torch.no_grad():
            return pred[:, 2:4].diag_embed().inverse().sum((1, 2))

    def careful(pred, target):
        try:
            return inverse(pred, target)
        except RuntimeError:
            return pred[:, 0]

    pairs = nearby_pairs(5)
    assert_close(fuse(inverse)(*pairs), inverse(*pairs).mean())
    with pytest.raises(FuseError, match="inside a try statement"):
        fuse(careful)(*pairs)


@pytest.mark.parametrize("target", [{}, [1.0], torch.ones(3, 5)])
def test_unsuitable_first_arguments_are_refused(target):
    with pytest.raises(FuseError, match="first two arguments"):
        fuse(plain)(torch.ones(4, 5), target)


def test_nan_and_infinity_are_kept(on):
    def faulty(pred, target):
        return (pred[:, 0].sqrt() + 1 / pred[:, 1]).clamp(min=0).maximum(target[:, 0] * 0)

    pred = on.tensor([[-1, 1, 1, 1, 0], [1, 0, 1, 1, 0], [0, 1, 1, 1, 0]])
    value, gradient = value_and_gradient(fuse(faulty), pred, pred, reduction="none", backend=on.backend)
    assert_close(value, on.tensor([math.nan, math.inf, 1]), equal_nan=True)
    assert gradient[2, 0] == math.inf


def test_equal_products_cancel_exactly(on):
    def gap(pred, target):
        areas = pred[:, 2] * pred[:, 3] - target[:, 2] * target[:, 3]
        return areas.abs() + (1 - pred[:, 2] / target[:, 2]).abs()

    target = nearby_pairs(50)[1].to(on.device)
    assert not any(x.any() for x in value_and_gradient(fuse(gap), target, target, backend=on.backend))


def test_our_losses_join_the_kernel(on):
    def mixed(pred, target, lam=2e-3, tsize=12):
        squares = (target[:, 2] / target[:, 3]).log().square().neg().exp()
        angle = torch.sin(2 * (pred[:, 4] - target[:, 4])) ** 2
        eel = rotloss.eel_loss(pred, target, lam=lam, tsize=tsize, reduction="none")
        both_move = rotloss.skew_iou(pred, (pred + target) / 2)
        inner = scaled(pred, target, weight=squares, alpha=1 + lam, reduction="none")
        return eel + squares * angle + both_move + inner + nn.KLDLoss(reduction="none")(2 * pred, 2 * target)

    fused = fuse(mixed)
    for lam, tsize in ((0.01, 20), (0.002, 12)):
        agrees(fused, *(x.to(on.device) for x in nearby_pairs(9)), on.backend, lam=lam, tsize=tsize)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_helper_keeps_its_gradient():
    @torch.jit.script
    def wave(x):
        return (2 * x.sin() + x * (x > 0).float()).view(x.size(0), -1)

    fused = fuse(lambda pred, target: wave(pred - target).sum(-1))
    for pairs in (7, 9):
        agrees(fused, *nearby_pairs(pairs))


@pytest.mark.parametrize(
    "function",
    [
        torch.vmap(lambda p, t: (p - t).view(5, 1).sin().sum()),
        lambda p, t: torch.func.grad(lambda x: x.square().sum())(p)[:, 0],
    ],
)
def test_a_transform_of_torch_func_keeps_its_gradient(function):
    fused = fuse(function)
    for pairs in (7, 5, 9):
        agrees(fused, *nearby_pairs(pairs))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


class Passed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, value: value.clone())
    backward = staticmethod(lambda ctx, g: (g, None))


def asserting(p, t):
    assert (p[:, 2] > 0).all()


def two_masks(p, t):
    return p[p[:, 4] > 0] + t[t[:, 4] > 0]


TOTAL = torch.zeros(())
REFUSED = [
    ("amax.*mixes different pairs.*goes back", lambda p, t: p[:, 0] / t[:, 2].amax()),
    ("cumsum.*mixes different pairs", lambda p, t: p[:, 0].cumsum(0)),
    ("indexing.*mixes different pairs", lambda p, t: p[:, 0] * t[0, 0]),
    ('soft_margin.*reduction="none"', lambda p, t: F.soft_margin_loss(p, t)),
    (r"add.*\(N, 1\) and \(N,\)", lambda p, t: (p[:, :1] + t[:, 0]).mean(1)),
    ("comes from another", lambda p, t: p[:, 0].flip(0)),
    ("roll.*number of pairs", lambda p, t: p[:, 0].roll(6)),
    ("indexing.*number of pairs", lambda p, t: p[:100, 0]),
    ("split.*number of pairs", lambda p, t: torch.cat([x[:, 0] for x in p.split(64)])),
    ("unbind.*loop over rows", lambda p, t: torch.stack([row.sum() for row in p])),
    ("mul.*its place", lambda p, t: p[:, 0] * torch.arange(len(p))),
    ("bool.*torch.where", lambda p, t: p[:, 0] if (t[:, 2] > 0).all() else p[:, 1]),
    ("item.*Python reads", lambda p, t: p[:, 0] * t.sum().item()),
    ("numpy.*Python reads", lambda p, t: p[:, 0] * torch.from_numpy(t.numpy())[:, 0]),
    ("bool.*Delete the assertion", asserting),
    (r"returns x\[mask\]", lambda p, t: p[p[:, 0] > 0].sum(-1)),
    ("add.*different masks", two_masks),
    ("nonzero.*shape depends", lambda p, t: p[:, 0].nonzero()),
    ("lgamma.*no rule", lambda p, t: p[:, 0].lgamma()),
    ("eigvalsh.*no rule", lambda p, t: torch.linalg.eigvalsh(p[:, :4].view(-1, 2, 2))[:, 0]),
    ("rand_like.*random", lambda p, t: p[:, 0] * torch.rand_like(p[:, 0])),
    ("add.*outside the function", lambda p, t: TOTAL.add_(p.detach().sum())),
    ("copy.*torch.zeros", lambda p, t: torch.Tensor(len(p), 5).copy_(p)),
    ("Reversed.*backward", lambda p, t: Reversed.apply(p)[:, 0]),
    ("Passed.*backward", lambda p, t: Passed.apply(p, t)[:, 0]),
    ("register_hook", lambda p, t: p.register_hook(print)),
    ("unsqueeze.*shape or the requires_grad", lambda p, t: t.unsqueeze_(1)),
    ("validate_args=False", lambda p, t: torch.distributions.Normal(p, t, validate_args=True).log_prob(t)),
    ("half.*float16", lambda p, t: p[:, 0].half()),
    ("over 512 numbers", lambda p, t: (p[:, :1] * torch.ones(2500)).sum(-1)),
    ("could be 0", lambda p, t: p[:, 0].long() // t[:, 2].long()),
    ("returns None", lambda p, t: None),
    ("returns a set", lambda p, t: {p[:, 0]}),
]


@pytest.mark.parametrize(("reason", "function"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_a_refusal_names_the_line(reason, function):
    code = function.__code__
    line = code.co_firstlineno + (code.co_name != "<lambda>")
    fused = fuse(partial(function))  # This cannot be proved pure, so it does not run yet.
    for pairs in (7, 11):
        with pytest.raises(FuseError, match=reason) as refusal:
            value_and_gradient(fused, *nearby_pairs(pairs))
        assert f"{__file__}, line {line}\n" in str(refusal.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda p, t: p[:, 0] / t[:, 2].amax(),
        lambda p, t: rotloss.skew_iou(p, t).lgamma(),
        lambda p, t: p.view(-1, 4, 2).sum((1, 2)) * t.sum().item(),
        lambda p, t, reduction="mean": p[:, 0] * torch.rand_like(p[:, 0]),
    ],
)
def test_a_pure_loss_of_boxes_is_refused_as_soon_as_it_is_fused(function):
    state = torch.get_rng_state()
    with pytest.raises(FuseError, match=f"line {function.__code__.co_firstlineno}"):
        fuse(function)
    assert torch.equal(torch.get_rng_state(), state)


def test_numbers_that_pytorch_would_reject_are_rejected_after_they_have_varied():
    power = fuse(lambda p, t, n: p[:, 0].long() ** n * p[:, 1])
    smooth = fuse(lambda p, t, n: F.smooth_l1_loss(p, t, beta=n / 2, reduction="none").sum(1))
    for fused in (power, smooth):
        for n in (2, 1):
            agrees(fused, *nearby_pairs(5), n=n)
        with pytest.raises((FuseError, RuntimeError), match=r"negative|beta"):
            fused(*nearby_pairs(5), n=-1)


def test_the_function_s_own_errors_are_left_as_they_are():
    with pytest.raises(RuntimeError, match=r"size of tensor a \(5\)"):
        fuse(lambda p, t: p + t[:, :4])(*nearby_pairs(7))
    with pytest.raises(ValueError, match="tau must be between"):
        fuse(lambda p, t: rotloss.kld_loss(p, t, tau=-1))(*nearby_pairs(7))


def test_a_refusal_cannot_be_caught_by_the_function():
    def careful(pred, target):
        try:
            return pred[:, 2] * pred.sum().item()
        except Exception:
            return pred[:, 2]

    with pytest.raises(FuseError, match="item"):
        fuse(careful)(*nearby_pairs(5))


def test_a_parameter_cannot_shadow_a_common_one():
    with pytest.raises(FuseError, match="weight"):
        fuse(lambda pred, target, weight=2.0: weight * pred[:, 0])


def test_copies_and_modules():
    pairs, module = nearby_pairs(9), nn.Loss(scaled, alpha=2.0, reduction="sum")
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert pickle.loads(pickle.dumps(fuse(plain)))(*pairs) == fuse(plain)(*pairs)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert other(*pairs) == scaled(*pairs, alpha=2.0, reduction="sum")
    assert nn.Loss(f"{__name__}:scaled").function is scaled
    with pytest.raises(TypeError, match=r"rotloss\.fuse"):
        nn.Loss(plain)


def test_threads_may_make_the_first_call_together():
    fused, pairs = fuse(lambda pred, target, gain: gain * plain(pred, target)), nearby_pairs(9)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda gain: fused(*pairs, gain=gain), [1.0, 2.0, 3.0, 4.0]))
    assert_close(torch.stack(values), torch.arange(1.0, 5) * plain(*pairs).mean())
