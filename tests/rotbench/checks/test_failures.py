"""A failure says where it comes from, what to do, and how to see it again."""

import re
import shlex
from functools import partial

import pytest
import torch

import rotbench
from rotbench.boxes.families import family
from rotbench.checks.report import repeat_command
from rotbench.testing import assert_loss
from tests.support import ROOT, cli, python


def root_at_zero(pred, target, gain=1.0):
    squares = (pred - target).square().sum(1)
    return gain * squares.sqrt()


def masked_too_late(pred, target):
    harmless = (pred[:, 2].detach() - 1e9).log().nan_to_num()
    squares = (pred - target).square().sum(1) + harmless
    return torch.where(squares > 0, squares**0.5, 0)


def determinant(pred, target):
    cos, sin, w, h = pred[:, 4].cos(), pred[:, 4].sin(), pred[:, 2] ** 4, pred[:, 3] ** 4
    w, h = w / (w + h), h / (w + h)
    a, b, d = w * cos**2 + h * sin**2, (w - h) * cos * sin, w * sin**2 + h * cos**2
    det = a * d - b * b
    return det.log()


def flat_box(pred, target):
    return (pred[:, 2] / target[:, 2].abs()).square()


def with_epsilon(pred, target, eps=1e-6):
    return (pred - target)[:, :4].square().sum(1) / (target[:, 2] * target[:, 3] + eps)


class Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gap):
        ctx.gap = gap
        return gap.norm(dim=1)

    @staticmethod
    def backward(ctx, upstream):
        return upstream[:, None] * ctx.gap / ctx.gap.norm(dim=1, keepdim=True)


def raises(pred, target):
    return (pred - target)[:, 9]


@pytest.mark.parametrize(
    ("loss", "options", "where", "cure"),
    [
        (
            root_at_zero,
            {},
            r"backward of sqrt, at .*test_failures.py:\d+: return gain \* squares",
            "A square root",
        ),
        (masked_too_late, {}, r"backward of pow, at .*return torch.where", "torch.where does not help"),
        (determinant, {}, r"by log, at .*\n.*det = a \* d - b \* b", "A determinant"),
        (flat_box, {}, r"first produced by div, at .*return \(pred", "--waive zero-sided"),
        (
            with_epsilon,
            {"like": partial(with_epsilon, eps=0)},
            r"epsilon 1e-06 in add, at .*eps\)",
            "too large",
        ),
        (lambda p, t: Length.apply(p - t), {}, r"by div, at .*return upstream", "A divisor is 0"),
        (raises, {}, r"raised at .*test_failures.py:\d+: return \(pred - target\)\[:, 9\]", ""),
    ],
)
def test_the_operation_its_line_and_the_cure_are_named(loss, options, where, cure):
    failure = rotbench.verify(loss, pairs=30, **options).failed[0].failures[0]
    assert re.search(where, failure.where)
    assert cure in failure.cure


def test_the_cure_for_a_root_keeps_the_loss_zero_at_a_match():
    cure = rotbench.verify(root_at_zero, pairs=5).failed[0].failures[0].cure
    expression = re.search(r"as in (.*\))\. ", cure)[1]

    def cured(pred, target):
        return eval(expression, {"torch": torch, "x": (pred - target).square().sum(1)})

    assert rotbench.verify(cured, pairs=20, expect="zero,stationary")


def test_nothing_is_said_twice():
    assert str(rotbench.verify(raises, pairs=5, expect="zero")).count("out of bounds") == 1


def test_one_line_that_fails_on_several_families_is_one_fault():
    report = str(rotbench.verify(lambda p, t: (p - t)[:, :2].square().sum(1).sqrt(), pairs=20))
    assert report.count("first produced by") == 1
    assert "A square root" in report


def test_assert_loss_fails_with_the_whole_report():
    assert assert_loss(root_at_zero, pairs=5, waive="identical,collinear edges")
    with pytest.raises(AssertionError) as caught:
        assert_loss(root_at_zero, pairs=5)
    assert re.fullmatch(
        r"FAIL: 1 of 5 checks.*Checks of.*Traits.*fix.*rerun[^\n]*", str(caught.value), re.DOTALL
    )


@pytest.mark.parametrize("loss", [root_at_zero, partial(root_at_zero, gain=1 / 3)])
def test_the_repeat_line_of_a_run_from_python_runs(loss, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report = rotbench.verify(loss, pairs=5, seed=3, boxes=family("thin", 9).target, waive="disjoint")
    again = cli(*shlex.split(repeat_command(report, report.failed[0]))[1:])
    assert again.exit_code == 1
    assert f"pred      {report.failed[0].failures[0].pred}" in again.stdout


def test_a_local_function_is_repeated_by_its_test(request):
    report = rotbench.verify(lambda p, t: root_at_zero(p, t), pairs=5)
    assert repeat_command(report, report.failed[0]) == f"pytest {request.node.nodeid}"


def test_a_script_that_checks_its_own_loss_is_repeated(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import rotbench.testing\n"
        "def loss(p, t):\n"
        "    return (p - t).square().sum(1).sqrt()\n"
        "rotbench.testing.assert_loss(loss, pairs=5)\n"
    )
    words = shlex.split(re.search(r"rerun +(.*)", python(script).stderr)[1])
    again = cli(*words[1:])
    assert (again.exit_code, "backward of sqrt" in again.stdout) == (1, True)
