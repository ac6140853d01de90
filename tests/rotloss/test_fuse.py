"""A fused function is a loss like the others, computes what the function does, or is refused."""

import copy
import inspect
import itertools
import math
import pickle
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rotloss
from rotloss import FuseError, fuse, nn
from rotloss.dispatch import kernel_of
from tests.pairs import nearby_pairs, value_and_gradient


@fuse
def scaled(pred, target, anchor=None, alpha=3.0, beta=0.5, root=False):
    """Smooth-L1 in units of the anchor."""
    errors = F.smooth_l1_loss(pred, target, beta=beta, reduction="none").sum(-1)
    errors = errors if anchor is None else errors / anchor[:, 2]
    errors = errors.sqrt() if root else errors
    return (errors + 1) ** (1 / alpha) if alpha >= 1 else errors.clamp(max=alpha * 100)


def plain(pred, target):
    return (pred - target).square().sum(-1, keepdim=True)


def agrees(fused, pred, target, backend=None, **keywords):
    got = value_and_gradient(fused, pred, target, reduction="none", backend=backend, **keywords)
    expected = value_and_gradient(fused.__wrapped__, pred, target, **keywords)
    assert_close(got, (expected[0].view(-1), expected[1]), rtol=1e-4, atol=1e-5, equal_nan=True)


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


def test_numbers_share_one_kernel(on):
    pred, target = (x.to(on.device) for x in nearby_pairs(20))
    settings = [{}, {"alpha": 1.0}, {"alpha": 7, "beta": 0.1}, {"beta": 2.0}]
    assert len({kernel_of(scaled, "float32", **keywords)[0] for keywords in settings}) == 1
    for keywords in [*settings, {"alpha": 0.03}, {"beta": 0.0}]:  # the function branches on alpha
        agrees(scaled, pred, target, on.backend, **keywords)


def test_a_changing_number_is_not_traced_again():
    calls = itertools.count()

    def counted(pred, target, alpha=1.0, gains=(1.0, 2.0), each=None):
        next(calls)
        return alpha * gains[0] * (pred * each).sum(-1) + torch.full_like(pred[:, 0], gains[1] / 2)

    fused, (pred, target) = fuse(counted), nearby_pairs(5)
    fused(pred, target, gains=(0.0, 1.0), each=torch.ones(5))
    for step in range(4):
        keywords = {"alpha": step / 3, "gains": (step + 0.5, 4.0), "each": torch.arange(5.0) + step}
        before = next(calls)
        value = fused(pred, target, reduction="none", **keywords)
        assert next(calls) == before + 1
        assert_close(value, counted(pred, target, **keywords))


def test_numbers_that_python_reads_are_followed():
    def read(pred, target, alpha=5.5, columns=2):
        return sum(pred[:, i] for i in range(columns)) * math.log(alpha) + torch.tensor(alpha).sqrt()

    fused = fuse(read)
    assert len({kernel_of(fused, "float32", alpha=alpha)[0] for alpha in (5.5, 6.0, 0.1)}) == 1
    for keywords in ({}, {"alpha": 9.0}, {"columns": 4}):
        agrees(fused, *nearby_pairs(5), **keywords)


SETTINGS = {"gain": 2.5}


class Scheduled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.power = 1.5
        self.register_buffer("scales", torch.ones(5))

    def forward(self, pred, target):
        return self.term(pred - target) * SETTINGS["gain"]

    def term(self, errors):
        return (errors * self.scales).abs().sum(-1) ** self.power


def test_what_the_function_reads_from_outside_is_not_frozen(monkeypatch):
    module, pairs = Scheduled(), nearby_pairs(5)
    fused = fuse(module)
    for change in (
        lambda: module.scales.data.mul_(3),
        lambda: setattr(module, "power", 0.7),
        lambda: monkeypatch.setitem(SETTINGS, "gain", 9.0),
        lambda: setattr(module, "scales", torch.arange(5.0)),
    ):
        change()
        agrees(fused, *pairs)
    module.scales.requires_grad_()
    with pytest.raises(FuseError, match="learnable"):
        fused(*pairs)
    with pytest.raises(FuseError, match="alpha requires a gradient"):
        scaled(*pairs, alpha=torch.ones((), requires_grad=True))


def test_containers_and_new_attributes_are_not_frozen():
    class Settings:
        gain = 1.5

    settings, options, table = Settings(), {}, np.full(2, 2.5)
    history, recent, long = [3.5], deque([4.5], maxlen=1), [5.5] * 100

    def reads(pred, target):
        gain = settings.gain * options.get("gain", 6.5) * history[-1] * recent[0] * long[70]
        return gain * pred[:, 0] + (pred[:, 2:4] * pred.new_tensor(table)).sum(-1)

    fused, pairs = fuse(reads), nearby_pairs(5)
    for change in (
        lambda: setattr(settings, "gain", 1.7),
        lambda: options.update(gain=6.7),
        lambda: table.fill(2.7),
        lambda: history.append(3.7),
        lambda: recent.append(4.7),
        lambda: long.__setitem__(70, 5.7),
    ):
        change()
        agrees(fused, *pairs)


def test_a_change_inside_a_large_container_is_followed():
    table, long, nested = np.full(5000, 2.5), [3.5] * 5000, [[4.5] for _ in range(100)]
    fused = fuse(lambda pred, target: pred[:, 0] * float(table[4500] * long[4500] * nested[70][0]))
    for container, at in ((table, 4500), (long, 4500), (nested[70], 0)):
        container[at] += 1.1
        agrees(fused, *nearby_pairs(5))
    huge = np.zeros(2**20 + 1)
    with pytest.raises(FuseError, match="ndarray of over 1,048,576 items"):
        fuse(lambda pred, target: pred[:, 0] * huge[0])


def later_rows_capped(p, t):
    values = p[:, 0].clone()
    values[100:].clamp_(max=1e3)
    return values


def one_of_two(p, t):
    plain, capped = p[:, 0], p[:, 0].clamp(max=1e3)
    return capped if p.size(0) > 100 else plain


BY_SIZE = {
    "a branch": lambda p, t: p[:, 0].clamp(max=1e3) if len(p) > 100 else p[:, 0],
    "one size": lambda p, t: p[:, 0].clamp(max=1e3) if p.shape[0] == 150 else p[:, 0],
    "a number": lambda p, t: p[:, 0].clamp(max=1e3 * max(len(p), 64)),
    "a hidden number": lambda p, t, gain=0.0: p[:, 0] + gain * (p.numel() // 500),
    "a tensor": lambda p, t: p[:, 0] * (torch.arange(len(p)) < 100),
    "chunks": lambda p, t: torch.cat([x[:, 0] * (i + 1) for i, x in enumerate(p.split(64))]),
    "one of ours": lambda p, t: rotloss.kld_loss(p, t, tau=1 + len(p) // 100, reduction="none"),
    "a slice": later_rows_capped,
    "a choice": one_of_two,
}


@pytest.mark.parametrize("function", BY_SIZE.values(), ids=BY_SIZE)
def test_what_changes_at_a_large_batch_is_refused_there(function):
    fused = fuse(function)
    for _ in range(2):
        with pytest.raises(FuseError, match=f"(?s)number of pairs.*{__file__}, line"):
            fused(*nearby_pairs(150))


def test_a_keyword_that_meets_the_size_is_checked_again():
    fused = fuse(lambda p, t, limit=1000: p[:, 0] * 2 if len(p) > limit else p[:, 0])
    agrees(fused, *nearby_pairs(150))
    with pytest.raises(FuseError, match="between 3 and 150"):
        fused(*nearby_pairs(150), limit=100)


def test_harmless_uses_of_the_size_are_checked_once_for_each():
    calls = itertools.count()

    def shaped(pred, target, gain=1.0):
        next(calls)
        assert pred.shape == target.shape
        assert len(pred) < 1000
        if len(pred) == 0:
            return pred.sum(-1)
        return gain * pred[:, :4].reshape(pred.shape[0] * 2, 2).view(len(pred), 4)[:, 0].squeeze().view(-1)

    fused, sizes = fuse(shaped), (1, 5, 150, 64)
    for size in sizes:
        agrees(fused, *nearby_pairs(size))
    before = next(calls)
    for size in (*sizes, 0):
        fused(*nearby_pairs(size), gain=size / 7)
    assert next(calls) == before + 1
    with pytest.raises(AssertionError):  # as in PyTorch
        fused(*nearby_pairs(1000))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_count_of_steps_in_a_tensor_compiles_nothing(shape):
    step, kernels = torch.zeros(shape, dtype=torch.long), set()
    fused = fuse(lambda pred, target: pred[:, 0] * (step / 10).clamp(max=1) + step * pred[:, 1])
    for _ in range(3):
        step += 7
        kernels.add(kernel_of(fused, "float32")[0])
        agrees(fused, *nearby_pairs(5))
    assert len(kernels) == 1


def test_a_number_that_a_decomposition_reads_is_followed():
    fused = fuse(lambda pred, target, eps=1e-6: torch.logit(pred[:, 0], eps))  # it clamps at 1 - eps
    agrees(fused, *nearby_pairs(5), eps=0.1)


def test_a_function_may_take_a_gradient_itself():
    fused = fuse(lambda p, t: torch.autograd.grad(p.square().sum(), p, create_graph=True)[0][:, 0])
    agrees(fused, *nearby_pairs(5))


def test_a_zero_keeps_its_sign():
    def bearings(pred, target):
        rise, run = pred[:, 1] - target[:, 1], -pred[:, 2]
        return sum(2**i * torch.atan2(y, run) for i, y in enumerate([-rise, 0 - rise, -rise + 0]))

    target = nearby_pairs(5)[1]
    agrees(fuse(bearings), target, target)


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
    assert kernel_of(fused, "float32")[0] == kernel_of(fused, "float32", lam=0.5, tsize=64)[0]
    agrees(fused, *(x.to(on.device) for x in nearby_pairs(9)), on.backend, lam=0.01, tsize=20)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_helper_keeps_its_gradient():
    @torch.jit.script
    def wave(x):
        return 2 * x.sin() + x

    agrees(fuse(lambda pred, target: wave(pred - target).sum(-1)), *nearby_pairs(5))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


GAIN, TOTAL = torch.nn.Parameter(torch.ones(())), torch.zeros(())
REFUSED = [
    ("mean.*mixes different pairs", lambda p, t: (p - t).abs().mean()),
    ("amax.*mixes different pairs", lambda p, t: p[:, 0] / t[:, 2].amax()),
    ("smooth_l1_loss.*mixes", lambda p, t: F.smooth_l1_loss(p, p * 2)),
    ("comes from another", lambda p, t: p[:, 0].flip(0)),
    ('kld.*reduction="none"', lambda p, t: rotloss.kld_loss(p, t)),
    ("number of pairs", lambda p, t: p[:, 0] / len(p)),
    ("its place", lambda p, t: p[:, 0] * torch.arange(len(p))),
    ("bool.*torch.where", lambda p, t: p[:, 0] if (t[:, 2] > 0).all() else p[:, 1]),
    ("item.*Python reads", lambda p, t: p[:, 0] * t[0, 0].item()),
    ("numpy", lambda p, t: p[:, 0] * torch.from_numpy(t.numpy())[:, 0]),
    ("indexing.*torch.where", lambda p, t: p[p[:, 0] > 0].sum(-1)),
    ("lgamma.*no rule", lambda p, t: p[:, 0].lgamma()),
    ("eigvalsh.*no rule", lambda p, t: torch.linalg.eigvalsh(p[:, :4].view(-1, 2, 2))[:, 0]),
    ("rand_like.*random", lambda p, t: p[:, 0] * torch.rand_like(p[:, 0])),
    ("learnable", lambda p, t: p[:, 0] * GAIN),
    ("outside the function", lambda p, t: p[:, 0] + TOTAL.add_(1)),
    ("Reversed.*backward", lambda p, t: Reversed.apply(p)[:, 0]),
    ("half.*float16", lambda p, t: p[:, 0].half()),
    ("over 512 numbers", lambda p, t: (p[:, :1] * torch.ones(2500)).sum(-1)),
    (r"shape \(3, 5\)", lambda p, t: p - t),
    ("returns a tuple", lambda p, t: (p[:, 0], t[:, 0])),
]


@pytest.mark.parametrize(("reason", "function"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_a_refusal_comes_at_once_with_the_line(reason, function):
    with pytest.raises(FuseError, match=reason) as refusal:
        fuse(function)
    assert f"{__file__}, line {function.__code__.co_firstlineno}\n" in str(refusal.value)


def test_a_refusal_cannot_be_caught_by_the_function():
    def careful(pred, target):
        try:
            return pred[:, 2].lgamma()
        except Exception:
            return pred[:, 2]

    with pytest.raises(FuseError, match="lgamma"):
        fuse(careful)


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
