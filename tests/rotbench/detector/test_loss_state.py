"""What a user's loss remembers is put back for each run, and survives a checkpoint."""

import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("torchvision")

from rotbench.detector.storage import load_checkpoint, save_checkpoint
from rotbench.detector.training.loss_state import resolve_seeded
from rotbench.detector.training.objective import try_out

HEAD = """
import argparse, array, collections, dataclasses, fractions, functools, itertools, logging, types
import numpy, torch

def error(pred, target):
    return (pred - target).abs().sum(1)
"""
REMEMBERING = {
    "class attribute": """
class f:
    mean = 1.0
    def __call__(self, pred, target):
        f.mean = 0.5 * f.mean + error(pred, target).mean().item()
        return error(pred, target) / f.mean
""",
    "attributes that start as None or are missing": """
class f(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = None
    def forward(self, pred, target):
        now = error(pred, target).mean().detach()
        self.mean = now if self.mean is None else 0.9 * self.mean + now
        self.steps = getattr(self, "steps", numpy.int32(0)) + 1
        return error(pred, target) * self.mean * self.steps.item()
""",
    "global": """
steps = 0
def f(pred, target):
    global steps
    steps += 1
    return error(pred, target) * steps
""",
    "closure": """
def make(steps=0):
    def f(pred, target):
        nonlocal steps
        steps += 1
        return error(pred, target) * steps
    return f
f = make()
""",
    "default argument": """
def f(pred, target, seen={"last": collections.deque(maxlen=2)}):
    seen["last"].append(error(pred, target).sum().item())
    return error(pred, target) * sum(seen["last"])
""",
    "changed in place, under two names": """
@dataclasses.dataclass(frozen=True)
class Frozen:
    sums: numpy.ndarray
SUMS = numpy.zeros(2)
FROZEN, SPACE = Frozen(SUMS), types.SimpleNamespace(total=torch.zeros(()))
def f(pred, target):
    SUMS[0] += 1
    SPACE.total += 1
    return error(pred, target) * FROZEN.sums[0] * SPACE.total
""",
    "a dict that a partial holds": """
def counted(pred, target, state):
    state["steps"] += 1
    return error(pred, target) * state["steps"]
f = functools.partial(counted, state={"steps": 0, "dtype": torch.float32})
""",
    "views, and a cache by device": """
class f:
    device = None
    def __call__(self, pred, target):
        if self.device != pred.device:
            self.device, self.sums = pred.device, torch.zeros(2)
            self.total, self.count = self.sums
        self.sums += torch.tensor([error(pred, target).sum().item(), 1])
        return error(pred, target) * self.total / self.count**2
""",
    "an object with slots that the first call makes": """
@dataclasses.dataclass(slots=True)
class Sums:
    steps: int = 0
    by_name: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    seen: collections.Counter = dataclasses.field(default_factory=collections.Counter)
SUMS = None
def f(pred, target):
    global SUMS
    SUMS = SUMS or Sums()
    SUMS.steps += 1
    SUMS.by_name[SUMS.steps % 2] += error(pred, target).sum().item()
    SUMS.seen[len(pred)] += 2
    return error(pred, target) * (SUMS.by_name[1] + SUMS.seen[2]) / SUMS.steps
""",
    "a fused module": """
import rotloss
class Counting(torch.nn.Module):
    steps = 0
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
    def forward(self, pred, target):
        self.steps += 1
        return error(pred, target) * self.steps * self.gain
f = rotloss.fuse(Counting())
""",
    "beside a logger, a cache and a device that is set again": """
LOG, FILE = logging.getLogger("mine"), open("log.txt", "w")
@functools.cache
def ones(count):
    return torch.ones(count)
class f(torch.nn.Module):
    steps = 0
    def forward(self, pred, target):
        self.steps, self.device = self.steps + 1, pred.device
        if self.steps > 2:
            LOG.info("step %d", self.steps)
        print(self.steps, file=FILE)
        return error(pred, target) * ones(self.steps).sum()
""",
}
COUNTED = """
def f(pred, target):
    {step}
    return error(pred, target) * {count}
"""
# The state, the statement that advances it, its value, and how the report must describe it.
UNSAVED = [
    ("argparse.Namespace(n=0)", "S.n += 1", "S.n", "S"),
    ("collections.UserDict(n=0)", "S['n'] += 1", "S['n']", "S.data"),
    ("itertools.count()", "pass", "next(S)", "S"),
    ("itertools.cycle([1, 2, 3])", "pass", "next(S)", "S"),
    ("iter(range(99))", "pass", "next(S)", "S"),
    ("(n for n in range(99))", "pass", "next(S)", "S"),
    ("array.array('i', [0])", "S[0] += 1", "S[0]", "S"),
    ("bytearray(1)", "S[0] += 1", "S[0]", "S"),
    ("numpy.zeros(1, object)", "S[0] += 1", "S[0]", "S"),
    ("torch.nn.Parameter(torch.zeros(()), False)", "S.add_(1)", "S", "S"),
    ("torch.nn.Dropout(0)", "S.p += 0.01", "S.p", "S"),
    ("type('Own', (dict,), {'n': 0})()", "S.n += 1", "S.n", "S"),
    ("[fractions.Fraction(0)]", "S[0] += 1", "int(S[0])", "a Fraction"),
]


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Loads a text's loss `f` as a new process would, and gives its function and state."""
    monkeypatch.chdir(tmp_path)

    def load(text):
        Path("mine.py").write_text(HEAD + text)
        for name in [name for name in sys.modules if name.startswith("rotbench_user_mine")]:
            monkeypatch.delitem(sys.modules, name)
        loss = resolve_seeded("mine.py:f")
        return loss.function, try_out(loss, None, torch.device("cpu"))

    return load


def values(function, steps):
    return [function(torch.full((2, 5), 1.0 + step % 2), torch.zeros(2, 5)).sum().item() for step in steps]


@pytest.mark.parametrize("text", REMEMBERING.values(), ids=REMEMBERING)
def test_variables_start_anew_in_each_run_and_resume(loaded, text):
    function, _ = loaded(text)
    expected = values(function, range(6))
    assert expected[0] != expected[2]

    function, state = loaded(text)
    state.load({})
    assert values(function, range(6)) == expected
    state.load({})
    assert values(function, range(3)) == expected[:3]
    save_checkpoint(Path("checkpoint.pt"), state.save())
    assert state.save()["loss_unsaved"] == []
    assert values(function, range(3, 6)) == expected[3:]  # saving does not disturb the run
    function, state = loaded(text)
    state.load(load_checkpoint(Path("checkpoint.pt")))
    assert values(function, range(3, 6)) == expected[3:]


@pytest.mark.parametrize(("start", "step", "count", "description"), UNSAVED, ids=[row[0] for row in UNSAVED])
def test_state_that_a_checkpoint_cannot_hold_is_named(loaded, start, step, count, description):
    function, state = loaded(f"S = {start}" + COUNTED.format(step=step, count=count))
    values(function, range(2))
    assert description in state.save()["loss_unsaved"]


def test_objects_that_do_not_change_need_not_be_saved(loaded):
    constants = ", ".join(start for start, *_ in UNSAVED if " for " not in start)
    function, state = loaded(f"S = [{constants}]" + COUNTED.format(step="pass", count="len(S)"))
    values(function, range(2))
    assert state.save()["loss_unsaved"] == []


def test_the_kernels_of_a_fused_loss_are_not_state(loaded):
    function, state = loaded(
        "import rotloss\nFUSED, KLD = rotloss.fuse(error), rotloss.nn.KLDLoss(reduction='none')\n"
        "def f(pred, target):\n    return FUSED(pred, target, reduction='none') + KLD(pred, target)\n"
    )
    function(torch.ones(7, 5), torch.ones(7, 5))
    assert state.save()["loss_unsaved"] == []


@pytest.mark.parametrize("step", ["global N; N += 1", "Counter.n += 1"])
def test_the_state_of_an_installed_package_is_noticed(loaded, tmp_path, monkeypatch, step):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/counting.py").write_text(
        f"N = 0\nclass Counter:\n    n = 0\ndef advance():\n    {step}\n    return N + Counter.n\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.delitem(sys.modules, "counting", raising=False)
    function, state = loaded(COUNTED.format(step="import counting", count="counting.advance()"))
    assert state.save()["loss_unsaved"] == []
    values(function, range(2))
    assert state.save()["loss_unsaved"] != []


SETS_ITSELF_UP = """
TABLE = torch.arange(1000.0)
class f:
    ready = False
    def __call__(self, pred, target):
        if not self.ready:
            self.scale, self.ready = torch.nn.Parameter(torch.ones(())), True
        return error(pred, target) * self.scale * TABLE[1]
"""


def test_a_loss_sets_itself_up_once_and_its_constants_are_not_saved(loaded):
    function, state = loaded(SETS_ITSELF_UP)
    state.load({})
    function(torch.ones(2, 5), torch.zeros(2, 5)).sum().backward()
    assert [parameter.grad.item() for parameter in state.parameters] == [10]
    assert state.save()["loss_variables"] == {}


def test_text_that_does_not_change_stays_out_of_the_checkpoint(loaded):
    function, state = loaded('TOKEN = "not for others"' + REMEMBERING["global"])
    values(function, range(2))
    save_checkpoint(Path("checkpoint.pt"), state.save())
    assert b"not for others" not in Path("checkpoint.pt").read_bytes()
    state.load(load_checkpoint(Path("checkpoint.pt")))
    assert (function.__globals__["TOKEN"], function.__globals__["steps"]) == ("not for others", 3)
