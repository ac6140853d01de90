import json
import shlex
from dataclasses import asdict

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import rotloss
import rotref
from rotbench.cli import main
from rotbench.errors import InputError
from rotbench.fitting.cases import AERIAL_SHARES, CASES, classify, problems
from rotbench.fitting.descent import OPTIMISERS
from rotbench.fitting.plot import draw_convergence
from rotbench.fitting.run import TUNED, fit


def relative_l1(pred, target):
    unit = torch.cat([target[:, 2:4], target[:, 2:4], torch.ones_like(target[:, 4:])], 1)
    return ((pred - target) / unit).abs().sum(1)


def run(*words):
    return CliRunner().invoke(main, ["fit", "--device", "cpu", *map(str, words)], catch_exceptions=False)


def test_each_case_is_what_it_says_and_starts_upright():
    anchor, target, case = problems(100)
    touching = case != "disjoint"
    assert list(dict.fromkeys(case)) == list(CASES)
    assert (classify(target)[touching] == case[touching]).all()
    assert not anchor[:, 4].any()
    assert ((rotref.skew_iou(anchor, target) > 0) == touching).all()


def test_eel_reaches_its_target_and_cannot_turn_squares():
    (found,) = fit(["eel"], pairs=16, lr=[0.03])
    assert found.figures["ordinary"].mean_iou >= 0.98
    assert found.figures["square"].mean_iou < 0.9


def test_known_weaknesses_show():
    fits = fit(["skew_iou", "l1", "modulated_5p"], pairs=16, steps=100, lr=[0.1])
    iou, plain, modulated = (found.figures for found in fits)
    assert (iou["disjoint"].failures, iou["disjoint"].steps_to_90, iou["ordinary"].failures) == (16, None, 0)
    assert plain["boundary"].steps_to_90 > 2 * modulated["boundary"].steps_to_90


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_figures_equal_those_of_a_plain_training_loop(optimiser):
    (found,) = fit([relative_l1], optimiser=optimiser, pairs=5, steps=40)
    trial = found.best("mean_iou")
    anchor, target = map(torch.from_numpy, problems(5)[:2])
    delta = torch.zeros_like(anchor, requires_grad=True)
    stepper = OPTIMISERS[optimiser].make([delta], lr=trial.lr)
    schedule, history = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, 40), []
    for _ in range(41):
        centre, sides = anchor[:, :2] + delta[:, :2] * anchor[:, 2:4], anchor[:, 2:4] * delta[:, 2:4].exp()
        pred = torch.cat([centre, sides, delta[:, 4:]], 1)
        history.append(rotref.skew_iou(pred.detach(), target))
        stepper.zero_grad()
        relative_l1(pred.float(), target.float()).sum().backward()
        stepper.step()
        schedule.step()
    overall, last = trial.figures["overall"], history[-1]
    halfway = np.flatnonzero((np.maximum.accumulate(history) >= 0.9).mean(1) >= 0.5)
    np.testing.assert_allclose(trial.convergence["overall"][0], np.mean(history, 1), atol=1e-8)
    assert (overall.above_75, overall.above_90) == ((last > 0.75).mean(), (last > 0.9).mean())
    assert (overall.failures, overall.steps_to_90) == ((last < 0.5).sum(), next(iter(halfway), None))


def test_each_figure_is_at_the_learning_rate_that_is_best_for_it():
    settings, rates = {"losses": ["kld"], "pairs": 8, "steps": 80}, (0.03, 0.1, 0.3)
    (found,) = fit(**settings, lr=rates)
    alone = {rate: fit(**settings, lr=[rate])[0].figures for rate in rates}
    for case, figures in found.figures.items():
        for name, sign in TUNED.items():
            values = {rate: getattr(alone[rate][case], name) for rate in rates}
            reached = [value for value in values.values() if value is not None]
            best = (max if sign > 0 else min)(reached, default=None)
            assert getattr(figures, name) == pytest.approx(best)
            assert values[found.best(name, case).lr] == pytest.approx(best)
    assert any(found.best("steps_to_90", case).lr > found.best("mean_iou", case).lr for case in CASES[:4])


def test_the_weighted_iou_counts_each_case_as_often_as_it_occurs():
    boxes = np.array([[0, 0, 30, 10, 0.4]] * 99 + [[0, 0, 20, 20, 0.7], [0, 0, 0, 0, 0]])
    for given, shares in ((boxes, {"ordinary": 0.99, "square": 0.01}), (None, AERIAL_SHARES)):
        (found,) = fit(["kld"], given, pairs=2, steps=10, lr=[0.03, 0.1])
        expected = max(
            sum(share * trial.figures[case].mean_iou for case, share in shares.items())
            for trial in found.trials
        )
        assert found.best_weighted.weighted_iou == [pytest.approx(expected)]
        assert sum(found.shares.values()) == pytest.approx(1)


def test_a_loss_that_breaks_on_some_boxes_keeps_the_others():
    def raises(pred, target):
        if (target[:, 2] == target[:, 3]).any():
            raise ValueError("a square")
        return relative_l1(pred, target)

    def nan_gradient(pred, target):
        flat = (target[:, 2] != target[:, 3]).float()
        return relative_l1(pred, target) + (flat + 0 * pred[:, 0]).sqrt()

    sound, *faulty = fit([relative_l1, raises, nan_gradient], pairs=3, steps=20)
    assert sound.fault is None
    for found, word in zip(faulty, ("a square", "gradient"), strict=True):
        square = found.figures["square"]
        assert (square.broken, square.failures, square.mean_iou, found.figures["overall"].broken) == (
            3,
            3,
            0,
            3,
        )
        assert found.figures["ordinary"] == sound.figures["ordinary"]
        assert word in found.fault.what + found.fault.got
        assert found.fault.target[2] == found.fault.target[3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loss_may_insist_on_either_dtype(dtype):
    (found,) = fit([lambda p, t: relative_l1(p @ torch.eye(5, dtype=dtype), t)], pairs=3, steps=20)
    overall = found.figures["overall"]
    assert (found.fault, overall.broken) == (None, 0)
    assert overall.mean_iou > overall.start_iou


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, t: 1 / 0, "ZeroDivisionError"),
        (lambda p, t: p[:, 0] * torch.nan, "not finite"),
        (lambda p, t: relative_l1(p, t).detach(), "no gradient"),
        (lambda p, t: relative_l1(p, t).mean(), "one value per pair"),
    ],
)
def test_a_loss_that_can_give_nothing_is_refused(loss, message):
    with pytest.raises(InputError, match=message):
        fit([loss])


def test_a_wrapper_of_ours_is_treated_as_ours():
    ours, theirs = fit(["l1", lambda p, t: rotloss.l1_loss(p, t, reduction="none")], pairs=3, steps=10)
    assert ours.figures == theirs.figures


def test_a_users_boxes_are_sorted_into_cases_and_degenerate_ones_left_out():
    boxes = np.array([[5e7, 5e7, 30, 10, 0.4], [0, 0, 30, 10, 1.55], [1, 1, 0, 0, 0], [1, 1, -9, 4, 1]])
    before = boxes.copy()
    (found,) = fit(["l1"], boxes)
    assert {name: figures.pairs for name, figures in found.figures.items()} == {
        "overall": 4,
        "ordinary": 1,
        "boundary": 1,
        "disjoint": 2,
    }
    assert (found.degenerate, found.best("failures").degenerate_broken) == (2, 0)
    assert found.figures["overall"].above_90 == 1
    assert (boxes == before).all()
    with pytest.raises(InputError, match="degenerate"):
        fit(["l1"], boxes[2:])


def test_the_picture_has_every_loss_in_every_case():
    fits = fit([f"l1:relative={flag}" for flag in ("true", "false")], pairs=2, steps=3)
    figure = draw_convergence(fits)
    assert [axes.get_title().split()[0] for axes in figure.axes] == ["overall", *CASES]
    for line, found in zip(figure.axes[1].lines, fits, strict=True):
        np.testing.assert_allclose(1 - line.get_ydata(), found.trials[0].convergence["ordinary"][0])
        assert line.get_label().endswith(f", lr {found.trials[0].lr:g}")


def test_seeds_are_the_runs_of_each_seed_at_one_learning_rate():
    (found,) = fit(["l1"], pairs=3, steps=15, seed=4, seeds=3)
    trial = found.trials[0]
    alone = [fit(["l1"], pairs=3, steps=15, seed=seed, lr=[trial.lr])[0] for seed in (4, 5, 6)]
    assert list(trial.by_seed) == [4, 5, 6]
    for seed, single in zip(trial.by_seed.values(), alone, strict=True):
        assert asdict(seed["thin"]) == pytest.approx(asdict(single.figures["thin"]))
    ious = [single.figures["overall"].mean_iou for single in alone]
    overall = trial.figures["overall"]
    assert (overall.pairs, overall.mean_iou) == (45, pytest.approx(np.mean(ious)))
    assert overall.failures == sum(single.figures["overall"].failures for single in alone)
    band = 1 - draw_convergence([found]).axes[0].collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == 1 - 15, 1]) == pytest.approx([min(ious), max(ious)])


def test_the_command_shows_the_spread_of_the_seeds(tmp_path):
    files = ["--json", tmp_path / "fit.json", "--latex", tmp_path / "fit.tex"]
    result = run("--loss", "smooth_l1", "--pairs", 2, "--steps", 5, "--seeds", 2, *files)
    data = json.loads((tmp_path / "fit.json").read_text())
    (entry,) = data["losses"]
    ious = [seed["overall"]["mean_iou"] for seed in entry["seeds"]]
    mean, deviation = np.mean(ious), np.std(ious, ddof=1)
    assert entry["overall"]["mean_iou_std"] == pytest.approx(deviation)
    assert deviation > 0
    assert f"smooth_l1  {mean:.3f} ± {deviation:.3f}" in result.output
    cell = rf"{mean:.3f} $\pm$ {deviation:.3f} {{\scriptsize\rlap{{({entry['overall']['mean_iou_lr']})}}"
    assert f"Smooth L1 & {cell}" in (tmp_path / "fit.tex").read_text()
    assert "--seeds 2" in data["repeat"]


def test_the_command_writes_every_format_and_the_command_that_repeats_it(tmp_path):
    (tmp_path / "my boxes.csv").write_text("cx,cy,w,h,theta\n5,5,30,10,0.4\n9,9,0,4,0.2\n")
    files = {option: tmp_path / f"out.{option}" for option in ("json", "markdown", "csv")}
    words = [word for option, path in files.items() for word in (f"--{option}", path)]
    words += ["--boxes", tmp_path / "my boxes.csv", "--plot", tmp_path / "fit.svg"]
    result = run("--loss", "l1", "--steps", 5, "--seed", 3, "--lr", "0.2", *words)
    data = json.loads(files["json"].read_text())
    assert (result.exit_code, data["boxes_read"]) == (0, 2)
    assert "1 degenerate target" in result.output
    assert f"| l1 | {data['losses'][0]['overall']['mean_iou']:.3f} (0.2) |" in files["markdown"].read_text()
    assert len(files["csv"].read_text().splitlines()) == 5
    assert "disjoint" in (tmp_path / "fit.svg").read_text()
    run(*shlex.split(data["repeat"])[2:], "--json", files["json"])
    assert json.loads(files["json"].read_text())["losses"] == data["losses"]


@pytest.mark.parametrize(
    "words",
    ["--plot fit.jpg", "--steps 0", "--seeds 0", "--pairs 10001", "--loss nothing", "--lr nan", "--lr 1,0"],
)
def test_bad_input_is_one_line(words):
    result = run(*words.split())
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert words.split()[1] in result.output
