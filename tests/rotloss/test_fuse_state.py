"""Every call of a fused function gives what the function would give then, with the same side effects."""

import copy
import math
import random
from collections import deque
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rotloss import FuseError, cost_matrix, fuse
from rotloss.fusing.recorder import Recorder
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.fusing import agrees, counting_kernels


class State:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Lookup:
    """Like a config object, it keeps its values where no code names them."""

    def __init__(self):
        vars(self)["_values"] = {"gain": 1.5}

    def __getattr__(self, name):
        if name != "gain":
            raise AttributeError(name)
        return self._values[name]


class Helper:
    def __init__(self, state):
        self.gain = state.number


def new_state():
    return State(
        number=1.5,
        steps=0,
        flag=True,
        lookup=Lookup(),
        history=deque([2.5], maxlen=2),
        table=np.full(3, 0.5),
        buffer=torch.tensor(1.5),
        columns=torch.ones(5),
        order=torch.tensor([0, 1, 2, 3, 4]),
        generator=random.Random(0),
        noise=torch.Generator().manual_seed(0),
        log=[],
    )


# A generated function is a sequence of these lines, which change `x`, of shape (N, 5).
LINES = [
    "x = x * s.number",
    "x = x + s.lookup.gain",
    "x = x / Helper(s).gain",
    "x = x * getattr(s, 'num' + 'ber')",
    "x = x.clamp(max=s.history[-1])",
    "x = x * float(s.table[1]) + s.table[2]",
    "x = x * x.new_tensor(s.table)[0]",
    "x = x.sin() if s.flag else x.cos()",
    "x = x * (2 if s.generator.random() < 0.5 else 1)",
    "x = x + s.generator.random()",
    "x = x + torch.rand(x.shape, generator=s.noise)",
    "s.steps += 1; x = x * min(s.steps / 4, 1) + s.steps",
    "s.steps += 1; x = x.abs() if s.steps % 3 else x",
    "x = x * s.buffer.exp().log()",
    "x = x * torch.tensor([1, 1, 1, s.number, s.buffer])",
    "x = x - s.columns; s.columns.mul_(0.9); x = x + s.columns",
    "x = x + s.buffer; s.buffer.data += torch.ones(())",
    "x = x * (2 if s.buffer > 2 else 1)",
    "x = x[:, s.order]",
    "x = x + s.columns.repeat(len(x), 1)",
    "x = x / len(x) + (len(x) > 5)",
    "x = x * (torch.arange(len(x)) < 4)[:, None]",
    "x = x.reshape(len(x) * 5).view(x.shape) + torch.ones(len(x), 5)",
    "s.log.append((tuple(x.shape), x.dtype, isinstance(x, torch.Tensor), x.requires_grad))",
    "s.kept = x.detach().sum(1)",
    "x = x + (s.kept.mean() if hasattr(s, 'kept') and s.kept.ndim == 0 else 0); s.kept = s.buffer * 2",
    "s.cache = getattr(s, 'cache', torch.arange(5.0)); x = x + s.cache",
]
CHANGES = [
    "s.number = u",
    "s.number = int(u) + 1",
    "s.flag = not s.flag",
    "s.lookup._values['gain'] = u",
    "s.history.append(u)",
    "s.table[:] = u",
    "s.buffer.fill_(u)",
    "s.buffer = torch.tensor(u)",
    "s.columns.numpy()[2] = u",
    "s.order = s.order.roll(1)",
    "s.steps = 0",
]


def generated(lines, state):
    body = "\n    ".join(["x = (pred - target) / 4", *lines, "return (x * torch.arange(1, 6)).sum(1)"])
    scope = {"torch": torch, "Helper": Helper, "s": state}
    exec(f"def loss(pred, target):\n    {body}", scope)
    return scope["loss"]


def observable(state):
    numbers = {name: x for name, x in vars(state).items() if isinstance(x, (torch.Tensor, int, float))}
    return numbers, state.noise.get_state(), state.generator.getstate()[1][-1]


@pytest.mark.parametrize("seed", range(len(LINES)))
def test_generated_functions_follow_generated_changes(seed):
    generator = random.Random(seed)
    # Only the first of the lines that store `kept` is used, as the second reduces what the first has stored.
    lines = [LINES[seed], *generator.sample([x for x in LINES if "s.kept" not in x], 2)]
    generator.shuffle(lines)
    states = new_state(), new_state()
    eager, fused = generated(lines, states[0]), fuse(generated(lines, states[1]))
    for _ in range(8):
        pairs = nearby_pairs(generator.choice([1, 2, 5, 9, 40]), seed)
        got = value_and_gradient(fused, *pairs, reduction="none")
        assert_close(got, value_and_gradient(eager, *pairs), rtol=1e-4, atol=1e-4)
        assert_close(observable(states[1]), observable(states[0]), rtol=1e-4, atol=1e-4)
        assert states[1].log == states[0].log
        changes, number = generator.sample(CHANGES, 3), generator.uniform(0.5, 4)
        for state in states:
            exec("\n".join(changes), {"torch": torch, "s": state, "u": number})


@pytest.mark.parametrize("fullgraph", [False, True])
def test_state_is_followed_under_torch_compile(fullgraph):
    def run(wrap):
        state = new_state()
        loss = wrap(generated(["x = x * s.number + s.lookup.gain * s.buffer", "s.steps += 1"], state))

        def step(pred, target):
            state.number += 1  # TorchDynamo delays this assignment until its graph has run.
            return loss(pred, target).sum()

        step = torch.compile(step, backend="eager", fullgraph=fullgraph) if wrap is fuse else step
        results = []
        for _ in range(3):
            results.append(value_and_gradient(step, *nearby_pairs(1)))
            state.lookup._values["gain"] += 1
            state.buffer += 1
        return results, state.steps

    torch._dynamo.reset()
    assert_close(run(fuse), run(lambda function: function))


def test_torch_compile_uses_the_kernel_if_it_may_break_its_graph():
    torch._dynamo.reset()
    fused = fuse(lambda p, t: (p - t).abs().sum(1))
    with counting_kernels() as kernels:
        torch.compile(lambda p, t: 2 * fused(p + 1, t), backend="eager")(*nearby_pairs(5))
    assert len(kernels) == 1


def test_a_compiled_helper_joins_the_kernel():
    torch._dynamo.reset()
    helper = torch.compile(lambda x: x.sin() * 2, backend="eager")
    fused = fuse(lambda p, t: helper(p - t).sum(1))
    for _ in range(2):
        agrees(fused, *nearby_pairs(5))


def test_a_first_call_under_activation_checkpointing():
    fused, pairs = fuse(lambda p, t: (p * t).sin().sum(1)), nearby_pairs(5)
    got = value_and_gradient(lambda p, t: checkpoint(fused, p, t, use_reentrant=False), *pairs)
    assert_close(got, value_and_gradient(fused, *pairs))


def test_the_function_runs_once_per_call_and_not_when_it_is_fused():
    calls = []
    fused = fuse(lambda p, t: calls.append(len(p)) or p[:, 0])
    for pairs in (3, 3, 0, 8):
        fused(*nearby_pairs(pairs))
    assert calls == [3, 3, 0, 8]


def test_a_stored_tensor_is_real_and_has_its_gradient():
    state = State()

    def keeping(pred, target):
        state.gap = pred - target
        return state.gap.abs().sum(1)

    fused, (pred, target) = fuse(keeping), nearby_pairs(5)
    fused(pred.requires_grad_(), target)
    first = state.gap
    fused(2 * pred, target)
    assert type(first) is torch.Tensor
    assert_close((first, copy.deepcopy(state.gap.detach())), (pred - target, 2 * pred - target))
    assert_close(torch.autograd.grad(first.sum(), pred)[0], torch.ones(5, 5))


def test_a_failed_call_leaves_no_stale_tensor():
    state = State(fails=True)

    def failing(pred, target):
        if state.fails:
            state.table, state.gap = torch.arange(5.0), pred - target
            raise KeyError
        return (state.gap + state.table).sum(1)

    fused, pairs = fuse(failing), nearby_pairs(7)
    with pytest.raises(KeyError):
        fused(*pairs)
    state.fails = False
    assert state.table.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(FuseError, match="another call"):
        fused(*pairs)


def test_a_change_to_an_argument_reaches_the_caller():
    def clamping(pred, target):
        pred[:, 2:4].clamp_(max=20)
        target[:, 4] *= -1
        return (pred - target).square().sum(1)

    def run(function):
        leaf, target = nearby_pairs(6)
        pred = leaf.requires_grad_() * 1
        value = function(pred, target).sum() + pred.sum()
        return value, pred, target, torch.autograd.grad(value, leaf)

    assert_close(run(lambda p, t: fuse(clamping)(p, t, reduction="none")), run(clamping))


def test_a_view_of_a_tensor_that_then_changes_is_refused():
    gain = torch.ones(1)

    def stale(pred, target):
        gains = gain.expand(len(pred))
        gain.add_(1)
        return pred[:, 0] * gains

    with pytest.raises(FuseError, match="has since changed"):
        fuse(stale)(*nearby_pairs(5))


@pytest.mark.parametrize("change", [lambda x: x.numpy().fill(2), lambda x: torch.nn.init.constant_(x, 2)])
def test_a_tensor_that_changes_after_it_was_read_gives_its_old_value_or_is_refused(change):
    gain, (pred, target) = torch.ones(1), nearby_pairs(7)

    def changing(pred, target):
        values = pred[:, 0] * gain
        change(gain)
        return values

    with suppress(FuseError):
        assert_close(fuse(changing)(pred, target, reduction="none"), pred[:, 0])


def test_a_change_to_an_argument_that_shares_memory():
    def flipping(pred, target):
        target[:, 4] *= -1
        return (pred - target).abs().sum(1)

    fused, (pred, target) = fuse(flipping), nearby_pairs(7)
    with pytest.raises(FuseError, match="shares memory"):
        fused(target, target)
    expected = flipping(pred, target.clone())
    assert_close(cost_matrix(fused, pred, target).diagonal(), expected)
    assert_close(fused(pred, target.requires_grad_()), expected.mean())


def test_a_learnable_tensor_that_the_function_creates_gets_its_gradient_or_is_refused():
    def creating(pred, target, make):
        state.gain = make(pred)
        return pred[:, 0] * state.gain

    state, fused, (pred, target) = State(), fuse(creating), nearby_pairs(7)
    fused(pred, target, lambda _: torch.ones((), requires_grad=True)).backward()
    assert_close(state.gain.grad, pred[:, 0].mean())
    with pytest.raises(FuseError, match="new learnable tensor"):
        fused(pred, target, lambda p: p.new_ones(()).requires_grad_())


def test_a_buffer_that_is_returned_is_not_taken_for_the_values_of_five_pairs():
    assert fuse(lambda p, t: ((p - t).mean(), TABLE))(*nearby_pairs(5))[1] is TABLE


TABLE, SQUARE = torch.arange(1.0, 6), torch.tensor([[2.0, 1], [0, 3]])


def rotated(p, t):
    rotation = torch.zeros(len(p), 2, 2)
    rotation[:, 0, 0] = rotation[:, 1, 1] = p[:, 4].cos()
    rotation[:, 1, 0], rotation[:, 0, 1] = p[:, 4].sin(), -p[:, 4].sin()
    return (rotation @ (torch.zeros(2, 2) + SQUARE) @ t[:, :2].view(len(t), 2, 1)).sum((1, 2))


def stacked(p, t):
    both = torch.cat([p, t]).square()
    return (both[: len(p)] - both[len(p) :]).sum(1) + sum(both.split([len(p), len(t)])).mean(1)


BY_SIZE = {
    "reshapes": lambda p, t: p[:, :4].reshape(p.shape[0] * 2, 2).view(len(p), 4).reshape(-1, 2, 2)[:, 1, 0],
    "factories": rotated,
    "stacked": stacked,
    "table": lambda p, t: (p * TABLE).sum(1) * p.new_ones(p.size(0)) + p[:, torch.arange(4)].sum(1),
    "row numbers": lambda p, t: p[torch.arange(len(p)), t.argmin(1)],
    "squeezed": lambda p, t: p[:, :1].squeeze().view(-1),
    "branch": lambda p, t: p[:, 0].clamp(max=50) if len(p) > 100 else p[:, 0],
    "number": lambda p, t: p[:, 0] / max(len(p), 64),
}


@pytest.mark.parametrize("first", [1, 2, 4, 5, 150])
@pytest.mark.parametrize("function", BY_SIZE.values(), ids=BY_SIZE)
def test_every_batch_size_is_right_whichever_comes_first(function, first):
    fused = fuse(function)
    for pairs in (first, 7, 1, 2, 3, 4, 5, 150, 101):
        agrees(fused, *nearby_pairs(pairs))
    with counting_kernels() as kernels:
        for pairs in (11, 12, 300):
            agrees(fused, *nearby_pairs(pairs))
    assert len(kernels) <= 1


PURE = """
import math, torch
import torch.nn.functional as F

def helper(x, *, power=2):
    return x.abs() ** power

def loss(pred, target, scale=2.0):
    with torch.no_grad():
        unit = target[:, 2:4].max(1).values
    terms = [F.softplus(helper(x / unit)) for x in (pred - target).unbind(1)]
    return scale * math.pi * torch.stack(terms, 1).sum(1)
"""


@pytest.mark.parametrize(
    "change",
    [
        "helper = lambda x: x.sin()",
        "helper.__kwdefaults__['power'] = 1",
        "helper.__code__ = (lambda x, *, power: x * power).__code__",
        "loss.__defaults__ = (3.0,)",
        "math = type('Constants', (), {'pi': 3})",
    ],
)
def test_a_pure_function_is_skipped_only_while_its_names_mean_the_same(change):
    exec(PURE, scope := {})
    fused = fuse(scope["loss"])
    with mock.patch.object(Recorder, "begin", autospec=True, side_effect=Recorder.begin) as begin:
        agrees(fused, *nearby_pairs(5))
        runs = begin.call_count
        agrees(fused, *nearby_pairs(9))
        assert begin.call_count == runs
    exec(change, scope)
    agrees(fused, *nearby_pairs(9))


@pytest.mark.parametrize(
    "body",
    [
        "return pred[:, 0] * (torch.initial_seed() % 7)",
        "return pred[:, 0] * torch.rand(())",
        "return pred[:, 0] * int(torch.randint(99, ()))",
        "module = torch; return pred[:, 0] * (module.initial_seed() % 7)",
        "return pred[:, 0] * ((torch if pred.ndim else math).initial_seed() % 7)",
        "import torch as local; return pred[:, 0] * (local.initial_seed() % 7)",
        "return pred[:, 0] * sum([seen[0] for _ in range(2)])",
        "return pred[:, 0] * loss.count",
        "return pred[:, 0] * pred.size(0)",
        "return pred[:, 0] * math.patched()",
    ],
)
def test_a_function_that_only_looks_pure_runs_at_every_call(body, monkeypatch):
    monkeypatch.setattr(math, "patched", lambda: scope["seen"][0], raising=False)
    scope = {"torch": torch, "math": math, "seen": [0]}
    exec(f"def loss(pred, target):\n    {body}", scope)
    fused = fuse(scope["loss"])
    with torch.random.fork_rng():
        for step in range(1, 4):
            scope["seen"][0], pairs, results = step, nearby_pairs(4 + step), []
            if "count" in body:
                scope["loss"].count = step
            for function in (partial(fused, reduction="none"), scope["loss"]):
                torch.manual_seed(step)
                results.append(function(*pairs))
            assert_close(*results)
