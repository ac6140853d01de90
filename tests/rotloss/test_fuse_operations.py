"""Every operation that `fuse` takes, against PyTorch's own value and gradient."""

import itertools
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rotloss
from tests.conftest import INTERPRETED
from tests.pairs import value_and_gradient

UNARY = """neg abs reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p cos sin tan asin acos atan
cosh sinh tanh asinh acosh atanh sigmoid relu floor ceil trunc round frac sign sgn nan_to_num
isnan isinf isfinite signbit square erf"""
REDUCTIONS = "sum mean prod amax amin argmax argmin var std logsumexp softmax log_softmax cumsum cumprod"
BINARY = """add sub rsub mul div pow hypot logaddexp atan2 maximum minimum fmax fmin copysign fmod remainder
lt le gt ge eq ne clamp clamp_min clamp_max logical_and logical_or logical_xor"""
ELEMENTWISE = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"x ** {n}": lambda x, y, n=n: x**n for n in (0, 3, -2, 0.5, -0.5, 1.5, 21)},
    **{
        f"{loss.__name__} {options}": lambda x, y, f=loss, o=options: f(x, y, reduction="none", **o)
        for loss, options in [
            (F.smooth_l1_loss, {"beta": 0.6}),
            (F.huber_loss, {"delta": 0.6}),
            (F.l1_loss, {}),
            (F.mse_loss, {}),
        ]
    },
    "floor_divide": lambda x, y: x.clamp(-1e5, 1e5).detach() // 0.7,
    "softplus": lambda x, y: F.softplus(x, 2),
    "leaky_relu": lambda x, y: F.leaky_relu(x),
    "hardtanh": lambda x, y: F.hardtanh(x),
    "where": lambda x, y: torch.where((x > 0) & ~(y > 1) | (x < -2) ^ (y < 0), x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2),
}


def assigned(p, t):
    out = torch.zeros_like(p)
    out[:, 0], out[:, 1:3] = p[:, 4], p[:, :2] * t[:, :2]
    out[:, 1] += out[:, 2]
    out[:, 5].fill_(3)
    out[:, 6:].copy_(p[:, 6:]).mul_(3)
    out[:, 7].zero_()
    out[p > 0.5] = 2.0
    return out


def indexed(p, t):
    out = t.clone()
    out[torch.arange(len(p)), p.argmin(1)] = p[:, 0]
    return out


def held(p, t):
    with torch.no_grad():
        scale = p.square().sum(-1, keepdim=True)
    passed = p.clone()
    passed.data.clamp_(min=0)
    return p * scale + p.detach() * p + 2 * passed


def by_angle(p, t):
    points = p.view(-1, 4, 2)
    offsets = points - points.mean(1, keepdim=True)
    order = torch.atan2(offsets[..., 1], offsets[..., 0]).argsort(1)
    first = points[torch.arange(len(p), device=p.device), points[..., 0].argmin(1)]
    return points.gather(1, order[..., None].expand(-1, -1, 2)) + first[:, None]


def matrix(p):
    return p[:, :4].reshape(-1, 2, 2) + 4 * torch.eye(2, device=p.device)


ALONG_AXES = {
    **{
        name: lambda p, t, name=name: getattr(torch, name)(p.view(-1, 2, 4), -1)
        for name in REDUCTIONS.split()
    },
    **{f"norm {n}": lambda p, t, n=n: (p - t).norm(n, dim=-1) for n in (0, 1, 2, 3, math.inf)},
    "max, min": lambda p, t: sum(p.max(-1)) + 2 * sum(p.min(-1)),
    "ties": lambda p, t: torch.cat([p, p[:, :3]], -1).amax(-1) + torch.maximum(p, p + 0).sum(-1),
    "any, all": lambda p, t: (p > 1).any(-1) + 2.0 * (p > -1).all(-1) + (p > 0).sum(-1),
    "sort": lambda p, t: sum(p[:, :4].sort(descending=True)),
    "topk, kthvalue": lambda p, t: sum(p[:, :4].topk(2)) + p[:, :4].kthvalue(2, keepdim=True)[0],
    "median": lambda p, t: p[:, :4].median(1).values,
    "cross": lambda p, t: torch.linalg.cross(p[:, :3], p[:, 3:6]),
    "order_corners": lambda p, t: rotloss.order_corners(p),
    "gather": by_angle,
    "index by two": lambda p, t: p.view(-1, 2, 4)[
        torch.arange(len(p)), (t[:, 1] > 0).long(), -p[:, :4].argmax(1)
    ],
    "index_select": lambda p, t: p.new_tensor([2, 3, 5]).index_select(0, p[:, :3].argmax(1)),
    "roll, flip, index": lambda p, t: p.roll(3, -1) * p.flip(1) + p[:, [1, 0, 3, 3, 7, 2, 2, -1]],
    "stack, repeat, pad": lambda p, t: F.pad(torch.stack([p, t], 1).repeat(1, 1, 2), (1, 0), value=2),
    "diag_embed, tril": lambda p, t: torch.diag_embed(p[:, :2]) @ matrix(p).tril() + matrix(p).triu(),
    "mm, mv, einsum": lambda p, t: (
        (p @ p.new_ones(8, 2)).sum(-1) + p @ p.new_ones(8) + torch.einsum("ni,ni->n", p, t)
    ),
    "inv, det": lambda p, t: matrix(p).inverse() * matrix(p).det()[:, None, None],
    "3 by 3": lambda p, t: torch.linalg.inv(
        F.pad(p, (0, 1)).view(-1, 3, 3) + 6 * torch.eye(3, device=p.device)
    ),
    "solve, logdet": lambda p, t: torch.linalg.solve(matrix(p), p[:, 4:6]) + matrix(p).logdet()[:, None],
    "cholesky": lambda p, t: torch.linalg.cholesky(matrix(p) @ matrix(p).mT),
    "triangular": lambda p, t: torch.linalg.solve_triangular(matrix(p), matrix(t), upper=False),
    "legacy": lambda p, t: p.new(p.size()).fill_(2).type(p.type()) * p * p.stride(1),
    "cdist": lambda p, t: torch.cdist(p.view(-1, 4, 2), t.view(-1, 4, 2)).amin(-1),
    "cosine, normalize": lambda p, t: F.cosine_similarity(p, t)[:, None] + F.normalize(p),
    "lerp, addcmul, addcdiv": lambda p, t: p.lerp(t, p).addcmul(p, t, value=2).addcdiv(t, p + 9),
    "decomposed": lambda p, t: F.silu(p) + p.deg2rad() + F.elu(p) + F.logsigmoid(p),
    "types": lambda p, t: (p.double() * 3).to(p.dtype) + (3 * p).long() + p.round(decimals=1),
    "scatter": lambda p, t: t.scatter(1, p[:, :4].argsort(1)[:, :2], p[:, 6:]).scatter(
        1, p.argmax(1, True), 2.0
    ),
    "scatter_add": lambda p, t: t.scatter_add(1, (p[:, :3] > 0).long(), p[:, 3:6]),
    "index_put": indexed,
    "one_hot": lambda p, t: F.one_hot(p.argmax(1), 8) * p,
    "cross_entropy": lambda p, t: F.cross_entropy(p, t[:, 1:].argmax(1), reduction="none"),
    "in place": assigned,
    "detach": held,
}


def one_a_row(cases, arguments):
    """One function, and so one compilation, in which target[:, 0] says which case a row takes."""

    def function(pred, target):
        out = 0
        for i, case in enumerate(cases):
            chosen = target[:, 0] == i
            # The first `where` keeps one case's NaN gradient from the rows of the others.
            values = case(*arguments(torch.where(chosen[:, None], pred, pred.detach()), target))
            values = values.to(pred.dtype).reshape(len(pred), -1)
            mixed = values * torch.arange(1, values.shape[1] + 1, device=pred.device)
            out = torch.where(chosen, mixed.sum(-1), out)
        return out

    return rotloss.fuse(function)


@cache
def elementwise():
    # A row must be finite, so infinities and NaN are made inside, as quotients.
    return one_a_row(
        ELEMENTWISE.values(), lambda p, t: (p[:, 0] + t[:, 1] / t[:, 2], p[:, 1] + t[:, 3] / t[:, 4])
    )


@cache
def along_axes():
    return one_a_row(ALONG_AXES.values(), lambda p, t: (p, t))


def by_case(cases, fused, pred, target, on):
    """For each case: its name, the kernel's value and gradient, and PyTorch's."""
    pred, target = (x.repeat(len(cases), 1).to(on.device) for x in (pred, target))
    target[:, 0] = torch.arange(len(cases)).repeat_interleave(len(pred) // len(cases))
    got = value_and_gradient(fused, pred, target, reduction="none", backend=on.backend)
    expected = value_and_gradient(fused.__wrapped__, pred.cpu(), target.cpu())
    return zip(cases, *(x.cpu().chunk(len(cases)) for x in (*got, *expected)), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementwise_operations_over_the_whole_range(dtype, on):
    info, single = torch.finfo(dtype), dtype is torch.float32
    sizes = [info.tiny / 8, 1e-20, 1e-4, 0.3, 0.5, 1, 1.5, 2, math.pi, 7, 30.5, 88.5, 100, 720, 12345.678]
    sizes += [3e9, 1e17, 1e25, 1e32, info.max / 4] if single else []
    numbers = [(sign * size, 0, 1) for size in sizes for sign in (1, -1)]
    numbers += [(0, 0, 1), (0, 1, 0), (0, -1, 0), (0, 0, 0)]
    rows = torch.tensor([(*x, *y) for x, y in itertools.product(numbers, repeat=2)], dtype=dtype)
    rows = rows[::7] if INTERPRETED else rows
    pred, target = rows[:, [0, 3, 0, 0, 0]], rows[:, [0, 1, 2, 4, 5]]
    ordinary = ((pred[:, :2].abs() < 50) & ((pred[:, :2].abs() > 1e-5) | (pred[:, :2] == 0))).all(1)
    ordinary &= (target[:, [2, 4]] == 1).all(1)
    wrong = []
    for name, value, gradient, truth, true_gradient in by_case(ELEMENTWISE, elementwise(), pred, target, on):
        rtol = (
            (100 if name in ("pow", "exp2", "erf") or "**" in name else 4) * info.eps * (1 if single else 20)
        )
        close = torch.isclose(
            value, truth, rtol=rtol, atol=1e-24 if name in ("sin", "tan") else info.tiny, equal_nan=True
        )
        if name in ("floor", "ceil"):  # a GPU takes a subnormal number for 0 here
            close |= (pred[:, 0] != 0) & (pred[:, 0].abs() < info.tiny) & (on.backend == "triton")
        if name in ("sin", "cos", "tan") and single:  # a huge angle is first rounded to one in [−π, π]
            allowed = 2 * info.eps * (1 + truth**2 if name == "tan" else 1)
            close |= (pred[:, 0].abs() > 4096) & ((value - truth).abs() < allowed)
        if name == "logaddexp":  # a sum of two terms near 1, which may cancel
            close |= (value - truth).abs() < info.eps
        if name in ("fmod", "remainder"):  # exact, up to the stated quotient
            close |= (pred[:, 0] / pred[:, 1]).abs() > (1e38 if not INTERPRETED else 6e7)
            close |= (pred[:, 1] != 0) & (pred[:, 1].abs() < info.tiny)
        known = ordinary[:, None] & true_gradient.isfinite() & truth.isfinite()[:, None]
        close &= (torch.isclose(gradient, true_gradient, rtol=8 * rtol, atol=8 * info.eps) | ~known).all(1)
        wrong += [
            f"{name} of {rows[i].tolist()}: {value[i]} {gradient[i, :2]}, "
            f"not {truth[i]} {true_gradient[i, :2]}"
            for i in (~close).nonzero()[:3, 0]
        ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.thorough)])
def test_operations_along_small_axes(dtype, on):
    pred, target = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0), dtype=dtype)
    tolerance = 300 * torch.finfo(dtype).eps
    for name, *results in by_case(ALONG_AXES, along_axes(), pred, target, on):
        assert_close(
            results[:2], results[2:], rtol=tolerance, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )


def whole(x):
    return (x * 1000).long()


INTEGERS = {
    "uint8": lambda p, t: whole(p).to(torch.uint8) * 7 - 200,
    "int16": lambda p, t: whole(p).short() ** 2,
    "int32": lambda p, t: (whole(p).int() * 1_234_567) % 1000,
    "int64": lambda p, t: (whole(p) * 6_364_136_223_846_793_005 + 1) % 1009,
    "division": lambda p, t: whole(p) // -7 + whole(p).div(7, rounding_mode="trunc") + whole(p).fmod(-7),
    "negative powers": lambda p, t: (2 * p).long() ** (2 * t).long(),
    "bits": lambda p, t: ((whole(p) >> 3) ^ (whole(t) << 2) | ~whole(p)) & 1023,
    "comparison": lambda p, t: (whole(p) + 2**40).clamp(min=2**40) > 2**40 + 1,
    "product": lambda p, t: whole(p).prod(1) % 997,
}


def test_integer_arithmetic_wraps_around_as_in_pytorch(on):
    pred, target = torch.randn(2, 110, 3, generator=torch.Generator().manual_seed(0))
    fused = one_a_row(
        [
            lambda p, t, f=f: f(p, t) + 0 * p[:, :1].sum(1, keepdim=f(p, t).ndim > 1)
            for f in INTEGERS.values()
        ],
        lambda p, t: (p, t),
    )
    for name, value, _, expected, _ in by_case(INTEGERS, fused, pred, target, on):
        assert_close(value, expected, rtol=1e-6, atol=0, msg=lambda text, n=name: f"{n}: {text}")


KINKS = {
    "elu": lambda p, t: F.elu(p[:, 0], 0.3) + F.celu(p[:, 1]) + F.selu(p[:, 2]),
    "sinc": lambda p, t: torch.sinc(p[:, 0].clamp(max=2)),
    "xlogy": lambda p, t: torch.xlogy(p[:, :1], p[:, 1:3].abs() + 1),
    "cross entropy": lambda p, t: F.binary_cross_entropy(
        p.clamp(-1, 3).relu() / 3, t * 0 + 0.3, reduction="none"
    ),
    "saturated": lambda p, t: F.binary_cross_entropy(p.sigmoid(), t * 0 + 0.3, reduction="none"),
    "hardswish": lambda p, t: F.hardswish(3 * p) + F.hardsigmoid(3 * p),
    "smooth": lambda p, t: F.mish(p) + F.silu(p) + F.softshrink(p, 1.0),
    "shrink, step": lambda p, t: F.hardshrink(p, 1.0) + p * torch.heaviside(p, t + 0.5).detach(),
    "root of abs": lambda p, t: p[:, 0].abs().sqrt(),
    "clamp by tensors": lambda p, t: torch.clamp(p[:, 0], p[:, 1], p[:, 2]),
}


def test_gradients_at_kinks_and_far_from_them(on):
    pred = torch.tensor([(*row, 0, 0) for row in itertools.product([-1.0, 0, 1, 200], repeat=3)])
    fused = one_a_row(KINKS.values(), lambda p, t: (p, t))
    for name, *results in by_case(KINKS, fused, pred, pred, on):
        assert_close(
            results[:2],
            results[2:],
            rtol=1e-5,
            atol=1e-5,
            equal_nan=True,
            msg=lambda text, n=name: f"{n}: {text}",
        )
