"""What is particular to one backend: threads on the CPU; the interpreter and compiled code for Triton."""

import itertools
import re
import warnings
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import rotloss
from rotbench.checks.memory import peak_bytes
from rotbench.output.environment import threads
from rotloss import backends
from tests.pairs import nearby_pairs, value_and_gradient
from tests.support import pairs, python


@pytest.mark.parametrize("team", [True, False])
@pytest.mark.parametrize(("name", "count"), [("kld", 50_000), ("eel", 300)])
def test_results_do_not_depend_on_the_threads(name, count, team, monkeypatch):
    if not team:
        monkeypatch.setattr("rotloss.cpu.threads._run_on_team", None)
    results = []
    for number in (1, 3):
        with threads(number):
            results.append(value_and_gradient(getattr(rotloss, f"{name}_loss"), *pairs(count)))
    assert_close(*results, rtol=0, atol=0)


def results_of_each_launcher():
    a, b = nearby_pairs(300)
    on_a_grid = value_and_gradient(rotloss.eel_loss, a, b, reduction="none")
    pairs = tuple(rotloss.assignment.overlapping_pairs(a, b))
    return on_a_grid, rotloss.pairwise_skew_iou(a, b), rotloss.nms(a, b[:, 0], 0.2), pairs


OTHER_WIDTH = """
import sys, torch
from rotloss.cpu import machine

machine.LANES = 24 - machine.LANES  # 8 for 16, or 16 for 8; LLVM fits either to the registers
from tests.rotloss.test_backends import results_of_each_launcher

torch.save(results_of_each_launcher(), sys.argv[1])
"""


def test_the_other_width_of_vectors_gives_the_same(tmp_path):
    run = python("-c", OTHER_WIDTH, tmp_path / "other.pt", ROTLOSS_CACHE_DIR=str(tmp_path))
    assert run.returncode == 0, run.stderr
    assert_close(torch.load(tmp_path / "other.pt"), results_of_each_launcher())


def test_memory_does_not_grow_with_tsize():
    pred, target = pairs(64)
    rotloss.eel_loss(pred, target)
    small, large = (
        peak_bytes(lambda t=tsize: rotloss.eel_loss(pred, target, tsize=t), "cpu") for tsize in (8, 512)
    )
    assert large < small + 1024


def test_numbers_do_not_recompile():
    from rotloss.cpu.elementwise import _compiled

    pred, target = pairs()
    rotloss.eel_loss(pred, target)
    before = _compiled.cache_info().misses
    rotloss.eel_loss(pred[:9], target[:9], tsize=20, k=3, lam=1, beta=0, reduction="sum")
    assert _compiled.cache_info().misses == before


def test_a_formula_cannot_branch():
    from rotloss.formula import op

    with pytest.raises(TypeError, match="cannot branch"):
        max(*op.inputs(2, "float32"))


def test_an_unserved_device_warns_once():
    backends._default.cache_clear()
    backends._obstacle.cache_clear()
    tensor = torch.ones(1, device="meta")
    with pytest.warns(RuntimeWarning, match="copied to the CPU.*meta"):
        assert backends.choose(None, tensor) == "cpu"
    with warnings.catch_warnings(action="error"):
        backends.choose(None, tensor)


@pytest.mark.parametrize(
    ("capability", "platform", "compiler", "error", "cause"),
    [
        ((6, 1), "linux", "gcc", None, "sm_70 or later, and this is sm_61"),
        ((8, 0), "linux", None, None, "needs a C compiler"),
        ((8, 0), "win32", None, None, None),  # triton-windows brings its own
        ((8, 0), "linux", "gcc", OSError("Python.h is missing"), "Python.h is missing"),
        ((7, 0), "linux", "gcc", None, None),
    ],
)
def test_a_gpu_that_triton_cannot_use_gets_the_cpu_kernels(
    capability, platform, compiler, error, cause, monkeypatch
):
    calls = pytest.importorskip("rotloss.gpu.calls")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("rotloss.gpu.probe.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("shutil.which", lambda name: compiler)
    monkeypatch.setattr("torch.version.hip", None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr(calls, "hardware", lambda device: calls.Hardware(32, 1))
    monkeypatch.setattr(calls, "run", Mock(side_effect=error))
    monkeypatch.setattr(backends, "_default", cache(backends._default.__wrapped__))
    monkeypatch.setattr(backends, "_obstacle", backends._obstacle.__wrapped__)
    tensor = SimpleNamespace(is_cpu=False, device=torch.device("cuda", 0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        chosen = {backends.choose(None, tensor) for _ in range(2)}
    assert chosen == {"cpu" if cause else "triton"}
    assert [cause in str(warning.message) for warning in caught] == ([True] if cause else [])
    assert backends.choose("triton", tensor) == "triton"


def test_the_choice_of_backend_compiles():
    def backend(tensor):
        return tensor + len(backends.choose(None, tensor))

    with warnings.catch_warnings(action="ignore"):
        assert torch.compile(backend, backend="eager", fullgraph=True)(
            torch.ones(2, device="meta")
        ).shape == (2,)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_calls_the_functions(tmp_path):
    class Head(torch.nn.Module):
        def forward(self, pred, target):
            kept = rotloss.nms(pred, target[:, 0], 0.1, groups=target[:, 1] > 300)
            near = rotloss.kld_loss(pred[kept], target[kept], avg_factor=3, tau=1.0, fun="sqrt")
            return (
                near + rotloss.l1_loss(pred, target, avg_factor=kept.sum()) + rotloss.skew_iou(pred, target)
            )

    torch.jit.script(Head()).save(tmp_path / "head.pt")
    loaded = torch.jit.load(tmp_path / "head.pt")
    assert_close(value_and_gradient(loaded, *pairs()), value_and_gradient(Head(), *pairs()))


def test_triton_never_falls_back():
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        rotloss.l1_loss(*pairs(), backend="triton")


@pytest.mark.parametrize("name", ["kld", "eel"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_launch_that_spills_nothing(name, dtype):
    offline = pytest.importorskip("rotloss.gpu.offline")
    from rotloss.gpu.calls import recording

    pred, target = pairs(512, dtype)
    keywords = {"weight": pred.detach() > 0, "avg_factor": torch.tensor(3), "backend": "triton"}
    with recording() as recorded:
        getattr(rotloss, f"{name}_loss")(pred, target, **keywords)
    (call,) = recorded
    for target_name in offline.TARGETS:
        compiled = offline.compile_call(call, target_name)
        assert offline.resources(compiled).spilled_bytes == 0
    # A call into the maths library, or IEEE division, would cost several times the rest.
    assert not re.search(r"\bcall\b|div\.rn\.f32", offline.compile_call(call, "sm_90").asm["ptx"])


def test_nms_compiles_and_its_launches_depend_on_the_count_alone():
    offline = pytest.importorskip("rotloss.gpu.offline")
    from rotloss.gpu.calls import recording

    boxes = torch.ones(5000, 5)
    with recording() as recorded:
        rotloss.nms(boxes, boxes[:, 0], 0.5, backend="triton")
    assert len(recorded) == 2 * 3
    for call, target in itertools.product(recorded[:2], offline.TARGETS):
        assert offline.resources(offline.compile_call(call, target)).spilled_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kld", "eel"])
class TestOnAGpu:
    def step(self, name, pred, target, **keywords):
        value = getattr(rotloss, f"{name}_loss")(pred, target, **keywords)
        return value.detach(), torch.autograd.grad(value, pred)[0]

    def test_three_launches_and_no_synchronisation(self, name):
        pred, target = pairs(512, device="cuda")
        keywords = {"weight": torch.ones_like(target), "avg_factor": target.new_tensor(9)}
        self.step(name, pred, target, **keywords)
        torch.cuda.synchronize()
        with torch.profiler.profile() as profile:
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.step(name, pred, target, **keywords)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        assert (
            1 <= sum(event.device_type == torch.profiler.DeviceType.CUDA for event in profile.events()) <= 3
        )

    def test_a_graph_replays_on_new_boxes(self, name):
        pred, target = pairs(512, device="cuda")
        with torch.cuda.stream(side := torch.cuda.Stream()):
            self.step(name, pred.detach().requires_grad_(), target)
        side.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = self.step(name, pred, target)
        for _ in range(2):
            target[:, 0] += 1
            graph.replay()
            assert_close(captured, self.step(name, pred, target))

    def test_the_mean_of_many_blocks_is_always_the_same(self, name):
        pred, target = pairs(3_000_000 if name == "kld" else 20_000, device="cuda")
        loss = getattr(rotloss, f"{name}_loss")
        means = torch.stack([loss(pred, target).detach() for _ in range(200)])
        assert (means == means[0]).all()
        assert_close(means[0].cpu(), loss(pred, target, backend="cpu").detach().cpu())
