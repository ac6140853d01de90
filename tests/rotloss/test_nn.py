"""The losses as modules, and in an ordinary PyTorch training loop."""

import copy
import inspect
import io
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rotloss
from rotloss import nn
from tests.pairs import nearby_pairs, value_and_gradient

ROOT = Path(__file__).parents[2]
CLASSES = [getattr(nn, title) for title in nn.__all__ if title not in ("FUNCTIONS", "Loss")]


def test_every_loss_has_a_class():
    functions = {value for name, value in vars(rotloss).items() if name.endswith("_loss")}
    assert {module().function for module in CLASSES} == functions
    assert len(CLASSES) == len(functions)


def test_a_new_loss_gets_a_class(monkeypatch):
    def my_iou_loss(pred, target, *, anchor=None, weight=None, reduction="mean", avg_factor=None, gain=2.0):
        return gain * rotloss.l1_loss(pred, target)

    monkeypatch.setitem(nn.FUNCTIONS, "my_iou", my_iou_loss)
    pairs = nearby_pairs(3)
    assert nn.classes_for_each_loss(nn.Loss)["MyIoULoss"](gain=3)(*pairs) == 3 * rotloss.l1_loss(*pairs)


@pytest.mark.parametrize("module", CLASSES)
def test_a_module_is_its_function(module):
    pred, target = nearby_pairs(9)
    loss = module()
    torch.testing.assert_close(
        value_and_gradient(loss, pred, target),
        value_and_gradient(loss.function, pred, target),
        rtol=0,
        atol=0,
    )
    assert isinstance(loss, nn.Loss)
    assert not loss.state_dict()
    assert {key: p.default for key, p in inspect.signature(module).parameters.items()} == loss.settings()


@pytest.mark.parametrize("module", [module for module in CLASSES if issubclass(module, nn._Declared)])
def test_a_class_declares_the_settings_of_its_function(module):
    hints = inspect.get_annotations(nn._BuiltIn) | inspect.get_annotations(module)
    declared = {key: (hint, getattr(module, key)) for key, hint in hints.items()}
    assert declared == {
        key: (p.annotation, p.default) for key, p in inspect.signature(module).parameters.items()
    }


def test_settings_and_arguments_reach_the_function():
    pred, target = nearby_pairs(9)
    call = {"anchor": target.flip(0), "weight": torch.arange(9.0), "avg_factor": 4}
    loss = nn.Loss("smooth_l1", beta=0.5)
    assert loss(pred, target, **call) == rotloss.smooth_l1_loss(pred, target, beta=0.5, **call)
    loss.beta, loss.reduction = 2.0, "none"
    assert torch.equal(loss(pred, target), rotloss.smooth_l1_loss(pred, target, beta=2, reduction="none"))


def test_names_can_be_guessed():
    assert nn.KldLoss is nn.KLDLoss
    assert nn.SmoothL1_8PLoss is nn.SmoothL18pLoss
    assert nn.SkewIouLoss is nn.SkewIoULoss
    with pytest.raises(AttributeError, match="EELLoss"):
        _ = nn.EllipticLoss
    assert repr(nn.L1Loss()) == "L1Loss(reduction='mean', backend=None, relative=True)"
    assert repr(nn.Loss("l1")).startswith("Loss('l1', ")


@pytest.mark.parametrize(
    ("name", "settings", "error", "message"),
    [
        ("ell", {}, ValueError, "name must be one of bcd, eel"),
        ("eel", {"tsize": 2}, ValueError, "tsize"),
        ("eel", {"lam": "big"}, TypeError, "lam"),
        ("eel", {"tau": 1}, TypeError, "'tau'.*tsize"),
        ("kld", {"fun": "ln"}, ValueError, "fun"),
        ("kld", {"reduction": "average"}, ValueError, "reduction"),
        ("kld", {"backend": "cuda"}, ValueError, "backend"),
        ("kld", {"weight": 2}, TypeError, "'weight'.*each call"),
    ],
)
def test_bad_settings_fail_at_construction(name, settings, error, message):
    with pytest.raises(error, match=message):
        nn.Loss(name, **settings)


@pytest.mark.parametrize("loss", [nn.Loss("kld", tau=2), *(module(reduction="sum") for module in CLASSES)])
def test_copies_keep_class_and_settings(loss):
    file = io.BytesIO()
    torch.save(loss, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)), loaded):
        assert (type(other), other.function, other.settings()) == (type(loss), loss.function, loss.settings())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(dtype):
    pred, target = nearby_pairs(16)
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 5)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 256.0)

    def step(target):
        before = model.bias.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            boxes = pred.to(dtype) + model(pred / 200)
            loss = nn.KLDLoss()(boxes, target)
        assert (boxes.dtype, loss.dtype) == (dtype, torch.float32)
        boxes.retain_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return boxes, not torch.equal(before, model.bias)

    boxes, stepped = step(target)
    expected = 256 * value_and_gradient(rotloss.kld_loss, boxes.float(), target)[1]
    assert stepped
    assert torch.equal(boxes.grad, expected.to(dtype))

    target[3, 0] = float("nan")
    assert not step(target)[1]
    assert scaler.get_scale() == 128


@pytest.mark.parametrize("function", [rotloss.kld_loss, rotloss.skew_iou, rotloss.pairwise_skew_iou])
def test_a_second_derivative_raises(function):
    pred, target = nearby_pairs(4)
    expected = value_and_gradient(function, pred, target)[1]
    pred.requires_grad_()
    (gradient,) = torch.autograd.grad(function(pred, target).sum(), pred, create_graph=True)
    torch.testing.assert_close(gradient, expected)
    with pytest.raises(RuntimeError, match="second derivative"):  # a gradient penalty beside another term
        (gradient.square().sum() + pred.sum()).backward()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.functional.hessian(lambda boxes: function(boxes, target).sum(), pred)


def test_importing_is_light():
    heavy = "rotbench rotref llvmlite triton shapely matplotlib click rich"
    heavy += " mmengine ultralytics torch._dynamo sympy"
    code = f"import sys, rotloss; rotloss.nn.EELLoss(); print(*set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_example_learns():
    example = runpy.run_path(str(ROOT / "examples/pytorch_training.py"))
    assert example["before"] < 0.6
    assert example["after"] > 0.85


def test_the_manual_runs_and_lists_every_class():
    page = (ROOT / "docs/how-to/pytorch.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, names := {})
    assert names["pred"].grad.any()
    assert all(f"| `{module().name}` | `{module.__name__}` |" in page for module in CLASSES)
