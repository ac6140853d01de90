"""A correct loss, and variations of it that break training only in some ways of calling it."""

import torch


def correct(pred, target):
    sides, target_sides = (box[:, 2:4].abs().clamp(min=1e-7) for box in (pred, target))
    centre = ((pred[:, :2] - target[:, :2]) / target_sides.prod(1, True).sqrt()).square().sum(1)
    size = (sides.log() - target_sides.log()).square().sum(1)
    return torch.log1p(centre + size + torch.sin(pred[:, 4] - target[:, 4]) ** 2)


def by_hand(backward=lambda slope, upstream: slope * upstream[:, None], shared=None):
    """Return `correct` as an autograd.Function that saves its gradient in the forward pass."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pred, target):
            ctx.kept = {} if shared is None else shared
            with torch.enable_grad():
                leaf = pred.detach().requires_grad_()
                values = correct(leaf, target)
                (ctx.kept["slope"],) = torch.autograd.grad(values.sum(), leaf)
            return values.detach()

        @staticmethod
        def backward(ctx, upstream):
            return backward(ctx.kept["slope"], upstream), None

    return lambda pred, target: Function.apply(pred, target)


def changing_upstream(change):
    return by_hand(lambda slope, upstream: slope * change(upstream)[:, None])


def with_the_usual_guard(pred, target):
    return pred.sum() * 0 if pred.numel() == 0 else correct(pred, target)


def multiplies_matrices(pred, target):
    identity = torch.eye(5, dtype=pred.dtype)
    return correct((pred @ identity).to(pred.dtype), (target @ identity).to(pred.dtype))


def reads_as_if_contiguous(pred, target):
    return correct(pred, target.as_strided(target.shape, (5, 1)))


def reseeds(pred, target):
    torch.manual_seed(0)
    return correct(pred, target)


def sets_the_default_dtype(pred, target):
    torch.set_default_dtype(torch.float64)
    return correct(pred, target)


def clamps_its_target(pred, target):
    target[:, 2:4].clamp_(min=1e-7)
    return correct(pred, target)


def zero_from(row):
    return lambda pred, target: correct(pred, target) * (torch.arange(len(pred)) < row)


CORRECT = {"plain": correct, "by hand": by_hand(), "with the usual guard": with_the_usual_guard}
# Each loss, words that both verify and the gate use about it, and the waiver with which it passes verify.
FAULTY = {
    "ignores the sign": (changing_upstream(torch.abs), "upstream gradient is negative", None),
    "overflows": (
        changing_upstream(lambda upstream: upstream.where(upstream < 65504, torch.inf)),
        "upstream gradient is large",
        None,
    ),
    "underflows": (
        changing_upstream(lambda upstream: upstream * (upstream.abs() > 6e-8)),
        "upstream gradient is small",
        None,
    ),
    "takes 0 for 1": (
        changing_upstream(lambda upstream: upstream + (upstream == 0)),
        "zero in some rows",
        None,
    ),
    "misreads a stride": (
        changing_upstream(
            lambda upstream: upstream.as_strided(upstream.shape, (min(upstream.stride(0), 1),))
        ),
        "upstream gradient is strided",
        None,
    ),
    "misreads a stride of 0": (
        changing_upstream(
            lambda upstream: upstream.as_strided(upstream.shape, (max(upstream.stride(0), 1),))
        ),
        "expanded by sum()",
        None,
    ),
    "scales what it saved": (
        by_hand(lambda slope, upstream: slope.mul_(upstream[:, None]).clone()),
        "retain_graph",
        None,
    ),
    "shares a buffer": (by_hand(shared={}), "two calls before one backward", None),
    "misreads columns": (reads_as_if_contiguous, "not contiguous", None),
    "clamps its target": (clamps_its_target, "overwrites its target", None),
    "multiplies matrices": (multiplies_matrices, "under autocast", "autocast"),
    "needs a row": (lambda p, t: correct(p, t) + 0 * p.detach().max(), "a batch of 0", "empty batch"),
    "covers one block": (zero_from(2048), "a batch of 2,120", "large batch"),
    "covers four blocks": (zero_from(4096), "a batch of 8,200", "large batch"),
    "reseeds": (reseeds, "changes a global random generator", "global state"),
    "sets the default dtype": (sets_the_default_dtype, "changes the default dtype", "global state"),
    "needs positive sides": (
        lambda p, t: correct(p, t) + 0 * torch.log(p[:, 2] + 1e-6),
        "negative side",
        "negative side",
    ),
}
