"""`verify` on other people's losses: no false alarm, and each fault found for what it is."""

import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rotbench
import rotloss
import rotref
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.report import repeat_command
from rotbench.errors import InputError
from tests.support import ROOT, cli


def squared(pred, target):
    return ((pred - target) ** 2).sum(-1)


def kld(pred, target):
    return rotloss.kld_loss(pred, target, tau=1, reduction="none")


def periodic(pred, target):
    return (pred[:, :4] - target[:, :4]).abs().sum(-1, keepdim=True) + (
        pred[:, 4:] - target[:, 4:]
    ).sin() ** 2


def in_place(pred, target):
    pred -= target
    return pred.abs().sum(-1)


def audit(loss, **keywords):
    return rotbench.verify(loss, **{"pairs": 100} | keywords)


def statuses(report):
    return {check.name: check.status for check in report.checks}


def failing(report):
    return {check.name for check in report.failed}


CORRECT = {
    "squared": squared,
    "periodic": periodic,
    "checkpointed": lambda p, t: (
        checkpoint(squared, p, t, use_reentrant=True) if p.requires_grad else squared(p, t)
    ),
    "root of iou": lambda p, t: 1 - (rotloss.skew_iou(p, t) + 1e-9).sqrt(),
    "huber": lambda p, t: torch.nn.functional.smooth_l1_loss(p, t, reduction="none").sum(1),
    "largest": lambda p, t: (p - t).abs().amax(1),
    "norm": lambda p, t: (p - t).norm(dim=1),
    "kld": kld,
    "iou": lambda p, t: 1 - rotloss.skew_iou(p, t),
    "log iou": lambda p, t: rotloss.skew_iou_loss(p, t, mode="log", reduction="none"),
    "eager gwd": lambda p, t: rotref.gwd_loss(p, t, xp=torch),
    "eager modulated": lambda p, t: rotref.modulated_5p_loss(p, t, xp=torch),
}


@pytest.mark.parametrize("name", CORRECT)
def test_no_false_alarm(name):
    report = audit(CORRECT[name])
    assert report
    assert set(statuses(report).values()) == {"pass"}


class Steeper(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: upstream * 1.01)


def cancelling(pred, target):
    return (pred * pred - 2 * pred * target + target * target).sum(-1)


def overwrites_what_backward_needs(pred, target):
    out = (pred - target).sigmoid()
    out *= 2
    return out.sum(-1)


FAULTY = {
    "a root at zero": (lambda p, t: squared(p, t).sqrt(), "finite", "identical"),
    "a logarithm of a zero side": (lambda p, t: (p[:, 2] / t[:, 2]).log() ** 2, "finite", "zero-sided"),
    "a gradient 1% too large": (lambda p, t: squared(Steeper.apply(p), t), "gradient", "ordinary"),
    "a detached angle": (
        lambda p, t: kld(torch.cat([p[:, :4], p[:, 4:].detach()], 1), t),
        "gradient",
        "ordinary",
    ),
    "cancellation": (cancelling, "float32 against float64", "far from the origin"),
    "a broken backward": (overwrites_what_backward_needs, "runs", "ordinary"),
    "a mean": (lambda p, t: squared(p, t).mean(), "runs", "ordinary"),
    "no tensor": (lambda p, t: None, "runs", "ordinary"),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_a_fault_is_found(fault):
    loss, check, where = FAULTY[fault]
    report = audit(loss)
    assert failing(report) == {check}
    assert any(where in failure.families for failure in report.failed[0].failures)


@pytest.mark.parametrize("like", [None, squared])
def test_the_wrong_components_and_their_factors_are_named(like):
    class Miswritten(Steeper):
        @staticmethod
        def backward(ctx, upstream):
            return upstream * upstream.new_tensor([1, 1, 2, 1, -1]) + upstream[:, [1]] * torch.eye(5)[0]

    report = audit(lambda p, t: squared(Miswritten.apply(p), t), like=like, pairs=20)
    failure = report.failed[-1].failures[0]
    assert failure.components.keys() >= {"cx", "w"}
    assert failure.components.keys() <= {"cx", "w", "θ"}
    assert (failure.components["cx"], failure.components["w"]) == (None, pytest.approx(2, rel=1e-3))
    assert "wrong in  cx, w (2 times the right value)" in repr(report)


class Deaf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, upstream: torch.ones_like(upstream))


@pytest.mark.parametrize(
    ("loss", "finding"),
    [
        (in_place, "overwrites its pred"),
        (lambda p, t: squared(p, t) / len(p), "changes in a batch of"),
        (lambda p, t: squared(p, t[:1]), "changes in a batch of"),
        (lambda p, t: periodic(p, t)[:, 0] + 1e-5 * torch.rand(len(p)), "from call to call"),
        (lambda p, t: Deaf.apply(squared(p, t)), "upstream gradient is uneven"),
        (lambda p, t: squared(p.squeeze(), t.squeeze()).unsqueeze(1), "raised"),
    ],
)
def test_a_loss_must_be_a_function_of_its_pair(loss, finding):
    (check,) = (check for check in audit(loss).failed if check.name == "pair by pair")
    assert finding in check.failures[0].what


@pytest.mark.parametrize("words", ["is not implemented", "is unsupported", "requires grad"])
def test_a_backward_that_raises_fails_whatever_it_says(words):
    class Raising(Deaf):
        @staticmethod
        def backward(ctx, upstream):
            raise RuntimeError(f"this mode {words}")

    report = audit(lambda p, t: Raising.apply(squared(p, t)), pairs=2)
    assert report.failed[0].failures[0].kind is Kind.RAISED


def test_dropout_is_reported_as_that_alone():
    assert failing(audit(lambda p, t: torch.nn.functional.dropout(squared(p, t), 0.1))) == {"pair by pair"}


def test_a_wrong_gradient_is_found_without_float64():
    def partly_detached(pred, target):
        return kld(torch.cat([pred[:, :2].detach(), pred[:, 2:]], 1).float(), target.float())

    assert failing(audit(partly_detached)) == {"gradient, coarsely"}


@pytest.mark.parametrize(
    "step",
    [
        lambda p, t: p[:, 2] * p[:, 3] > 1.9 * t[:, 2] * t[:, 3],
        lambda p, t: (p[:, 0] - t[:, 0]).abs() > t[:, 2:4].amax(1),
    ],
)
def test_a_jump_along_size_or_offset_is_found(step):
    assert failing(audit(lambda p, t: kld(p, t) + 0.1 * step(p, t), expect="continuous")) == {"traits"}


def test_an_exception_comes_with_its_pair():
    def fussy(pred, target):
        if (target[:, 2] == 0).any():
            raise ZeroDivisionError("flat box")
        return squared(pred, target)

    report = audit(fussy)
    (failure,) = report.failed[0].failures
    assert (failing(report), failure.target[2], failure.got) == ({"runs"}, 0, "ZeroDivisionError: flat box")
    assert "flat box" in repr(report)
    assert report.behaviour


def test_a_loss_that_returns_its_mean_is_told_so():
    text = repr(audit(lambda p, t: squared(p, t).mean(), pairs=8))
    assert "`reduction` argument" in text
    assert "raise" not in text


def test_a_loss_that_drops_some_pairs_is_a_finding():
    (check, *_) = audit(lambda pred, target: squared(pred, target)[target[:, 2] > 0]).failed
    assert check.failures[0].what == "its result has the wrong shape"
    assert check.failures[0].target[2] == 0


def test_what_cannot_apply_is_skipped_with_its_reason():
    on_numpy = audit(lambda p, t: torch.from_numpy(abs(p.numpy() - t.numpy()).sum(1)), waive="no gradient")
    assert on_numpy
    assert "no gradient" in on_numpy.checks[2].skipped
    assert on_numpy.behaviour[0].traits["pulls"] is None
    for single in (lambda p, t: squared(p.float(), t.float()), lambda p, t: (p - t).abs() @ torch.ones(5)):
        report = audit(single, waive="autocast")
        assert statuses(report) == {
            "runs": "pass",
            "finite": "pass",
            "gradient": "skipped",
            "gradient, coarsely": "pass",
            "pair by pair": "pass",
            "float32 against float64": "skipped",
        }


def test_a_deliberate_detach():
    def eel(pred, target):
        return rotloss.eel_loss(pred, target, tsize=16, lam=0.01, reduction="none")

    (check,) = audit(eel).failed
    assert "detach" in check.failures[0].hint
    assert audit(eel, detached=True)
    assert failing(audit(lambda p, t: -eel(p, t), detached=True)) == {"downhill"}


def test_traits_fail_only_when_expected():
    assert not audit(squared).behaviour[0].traits["continuous"]
    report = audit(squared, expect="continuous,translation")
    assert [failure.what.split(":")[0] for failure in report.failed[0].failures] == ["continuous"]
    assert "squared --pairs 100 --seed 0 --expect continuous,translation" in repeat_command(
        report, report.failed[0]
    )
    assert audit(kld, expect=["continuous", "not-squares"])


def test_a_jump_away_from_any_boundary_is_found():
    def stepped(pred, target):
        return kld(pred, target) + 0.05 * ((pred[:, 4] - target[:, 4]) * 2).sin().abs().gt(0.83)

    (found,) = audit(stepped).behaviour
    assert found.figures["jump"] == pytest.approx(0.05, rel=1e-3)


def scaled(factors):
    return lambda p, t: kld(p * p.new_tensor(factors), t * t.new_tensor(factors))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (scaled([1, 1, 1, 1, math.pi / 180]), ["degrees"]),
        (scaled([1, 1, 1, 1, -1]), ["opposite sense"]),
        (scaled([1, 1, 1, 1, -math.pi / 180]), ["degrees", "opposite sense"]),
        (lambda p, t: kld(p[:, [0, 1, 3, 2, 4]], t[:, [0, 1, 3, 2, 4]]), ["sides swapped"]),
        (lambda p, t: rotref.kld_loss(t, p, tau=1, xp=torch), ["arguments swapped"]),
        (lambda p, t: 5.5 * kld(p, t), ["factor of 5.5"]),
        (lambda p, t: 1 - kld(p, t), ["similarity"]),
        (squared, ["No convention"]),
    ],
)
def test_like_names_the_convention(loss, words):
    (check,) = (
        check for check in audit(loss, like="kld:tau=1", pairs=10).failed if check.name == "like kld:tau=1"
    )
    hint = check.failures[0].hint
    assert all(word in hint for word in words)
    assert hint.count(";") == len(words) - 1


def test_like_passes_the_same_loss():
    assert statuses(audit(kld, like="kld:tau=1"))["like kld:tau=1"] == "pass"


def test_from_a_file_or_a_module(tmp_path, monkeypatch):
    (tmp_path / "beside_my_loss.py").write_text("POWER = 2\n")
    source = "from beside_my_loss import POWER\ndef loss(p, t):\n    return ((p - t) ** POWER).sum(1)\n"
    (tmp_path / "my_loss.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    for spec in ("my_loss.py:loss", "my_loss:loss"):
        assert cli("verify", "--loss", spec, "--pairs", 5).exit_code == 0
    assert cli("verify", "--loss", "my_loss.py:loss", "--json", "my_loss.py").exit_code == 2
    assert (tmp_path / "my_loss.py").read_text() == source


@pytest.mark.parametrize(
    ("library", "like", "families"),
    [
        ("torchvision", "skew_iou", {"one ulp apart", "collinear edges", "tiny"}),
        ("ultralytics", "probiou", {"thin", "tiny"}),
    ],
)
def test_known_faults_of_other_libraries_are_found(library, like, families):
    pytest.importorskip(library)
    report = rotbench.verify(f"{ROOT}/examples/audit_{library}.py:loss", like=like)
    (check,) = (check for check in report.failed if check.name.startswith("like"))
    assert families <= check.failures[0].families.keys()


@pytest.mark.parametrize("factor", [1e-8, 1e6])
def test_a_constant_factor_changes_no_verdict(factor):
    usual, times = audit(kld), audit(lambda p, t: factor * kld(p, t), like=lambda p, t: factor * kld(p, t))
    assert times
    assert times.behaviour[0].traits == usual.behaviour[0].traits
    assert failing(audit(lambda p, t: factor * squared(Steeper.apply(p), t))) == {"gradient"}
    assert failing(audit(lambda p, t: factor * cancelling(p, t))) == {"float32 against float64"}
    flipped = audit(lambda p, t: -factor * kld(p, t), like=lambda p, t: factor * kld(p, t))
    assert "factor of -1" in flipped.failed[0].failures[0].hint


def in_pixels(p, t, share=1.0):
    return ((p - t)[:, :4] ** 2).sum(1) + share * (p - t)[:, 4] ** 2


def in_numpy(p, t):
    return np.abs(p - t)[:, :4].sum(1) + np.square(np.sin(p[:, 4] - t[:, 4]))


def test_like_takes_a_users_reference_and_sees_a_small_term():
    assert audit(in_pixels, like=squared)
    (check,) = audit(lambda p, t: in_pixels(p, t, 0.99), like=squared).failed
    assert [failure.what for failure in check.failures] == ["wrong value", "wrong gradient"]


def test_like_takes_numpy_and_differences_it():
    report = audit(periodic, like=in_numpy)
    assert report
    assert report.checks[-1].differences[Quantity.GRADIENT].greatest > 0
    check = audit(lambda p, t: periodic(Steeper.apply(p), t), like=in_numpy).checks[-1]
    assert [failure.what for failure in check.failures] == ["wrong gradient"]


@pytest.mark.parametrize(
    "useless", [lambda p, t: p.sum(), lambda p, t: p[:, 0] * math.nan, lambda p, t: 1 / 0]
)
def test_a_reference_that_could_fail_nothing_is_refused(useless):
    with pytest.raises(InputError, match="cannot be a reference"):
        audit(squared, like=useless)


def test_a_gradient_at_a_perfect_match_is_seen():
    def at_rest(p, t):
        return rotloss.l1_loss(p, t, relative=False, reduction="none")

    def one_sided(p, t):
        return at_rest(p, t) + (p == t).all(1) * (p - p.detach())[:, 0]

    options = {"like": "l1:relative=false", "expect": "stationary"}
    assert audit(at_rest, **options)
    assert failing(audit(one_sided, **options)) == {"like l1:relative=false", "traits"}


def test_a_waived_family_is_left_out_and_named():
    def of_sides(p, t):
        return (p[:, 2] / t[:, 2]).log() ** 2

    assert not audit(of_sides)
    report = audit(of_sides, waive="Zero_Sided, far-from-the-origin,negative side")
    assert report
    assert "Waived, and so not checked: zero-sided, far from the origin, negative side." in str(report)


def test_a_function_of_corners_is_given_corners():
    report = audit(lambda p, t: (p - t).reshape(len(p), 4, 2).square().sum((1, 2)))
    assert report
    assert report.behaviour[0].traits["rotation"]


def test_the_pair_of_a_jump_is_shown():
    report = audit(squared)
    pair = report.behaviour[0].witnesses["continuous"]
    assert "squared is not continuous" in str(report)
    assert str(pair.pred) in str(report)
    before = float(squared(*torch.tensor([pair.pred, pair.target], dtype=torch.float64)))
    assert f"from {before:.6g} to" in pair.got


def test_a_reference_that_rounds_to_float32_judges_values_only():
    def single(pred, target):
        return np.square(np.float32(pred) - np.float32(target)).sum(1)

    report = audit(squared, like=single, pairs=20)
    assert report.passed, report
    assert "values only" in str(report)
    assert failing(audit(lambda p, t: 1.01 * squared(p, t), like=single, pairs=20)) == {"like single"}


def test_a_reference_that_is_mostly_nan_is_no_pass():
    report = audit(squared, like=lambda p, t: squared(p, t).where(torch.arange(len(p)) == 0, torch.nan))
    assert "its reference is not finite on most" in repr(report)


def test_an_exception_on_a_side_of_0_names_the_waiver():
    report = audit(lambda p, t: squared(p, t) + 0 * t[:, 2:4].diag_embed().inverse()[:, 0, 0], pairs=8)
    assert "--waive zero-sided" in report.failed[0].failures[0].cure


@pytest.mark.parametrize(
    "loss", [lambda p, t: squared(p, t).detach(), lambda p, t: squared(p, t).detach().requires_grad_()]
)
def test_a_loss_without_a_gradient_fails_unless_that_is_waived(loss):
    assert audit(loss, pairs=4).failed[0].failures[0].kind is Kind.NO_GRADIENT
    waived = audit(loss, pairs=4, waive="no gradient")
    assert waived
    assert "cannot train" in repr(waived)


def test_a_loss_with_the_wrong_sign_gets_a_warning():
    assert "Check its sign" in repr(audit(lambda p, t: -kld(p, t), pairs=4))
    assert "Check its sign" not in repr(audit(kld, pairs=4))
