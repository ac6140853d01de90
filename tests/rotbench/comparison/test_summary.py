"""The answer follows from the figures."""

import pytest

from rotbench.comparison import table
from rotbench.comparison.summary import Evidence, summary


def row(loss, iou, spread, **changes):
    usual = table.Row(loss, True, 0.0, True, True, True, 0.9, spread, 1.0, 0.5, 1e-8, iou, 0.1, 0.1, 0.1)
    return usual._replace(**changes)


def said(rows, failing=(), leaders=None, own=(), times=None):
    return [line.display for line in summary(Evidence(rows, failing, own, times or {}, False, leaders))]


@pytest.mark.parametrize(
    ("rows", "failing", "opening"),
    [
        ([row("a", 0.9, 0.01), row("b", 0.95, 0.1)], (), "Try b first. Of these losses, it reaches"),
        ([row("a", 0.945, 0.01), row("b", 0.95, 0.1)], (), "Try a first. Of these losses, it ties with b"),
        (
            [row("a", 0.9, 0.1), row("b", 0.95, 0.1, continuous=False)],
            (),
            "Try a first. Of the losses that have",
        ),
        ([row("a", 0.9, 0.1), row("b", 0.95, 0.1, smooth=False)], (), "Try a first."),
        ([row("a", 0.9, 0.1, smooth=False), row("b", 0.95, 0.1, smooth=False)], (), "Try b first. Of these"),
        ([row("a", 0.8, 0.1), row("b", 0.9, 0.1)], ["b"], "Try a first. Of the losses that pass"),
        ([row("a", 0.8, 0.1), row("b", 0.9, 0.1)], ["a", "b"], "No loss can be recommended"),
        ([row("a", None, None), row("b", None, 0.1)], (), "No loss can be recommended"),
        ([row("a", 0.4, 0.1), row("b", 0.9, 0.1, smooth=False)], (), "Try b first."),
        # b is far better on the rare cases, which the unweighted means show.
        ([row("a", 0.99, 0.1, ordinary_iou=0.4), row("b", 0.95, 0.1, overall_iou=0.95)], (), "Try a first."),
        ([row("a", 0.8, 0.1)], (), "a is the only loss"),
    ],
)
def test_the_choice(rows, failing, opening):
    assert said(rows, failing)[0].startswith(opening)


def test_the_findings():
    rows = [row("skew_iou", 0.8, 0.0, pulls=False), row("kld", 0.9, 0.06, squares=False), row("m", 0.99, 0.1)]
    times = {"kld": {512: 1e-4, 9999: 1.0}, "m": {512: 2e-3}}
    assert said(rows, failing=["m"], own=["m"], times=times)[1:-1] == [
        "Your loss m ranks 1 of 3 by weighted IoU (0.990 at learning rate 0.1), "
        "and 3 of 3 by closeness to IoU (error 0.100).",
        "Failing: m. See the failures below. Otherwise m would be the choice.",
        "Blind to a square's angle: KLD.",
        "No pull on disjoint boxes: SkewIoU.",
        "Closest to IoU: SkewIoU (error 0.000), then KLD (error 0.060).",
        "Time on 512 pairs: from 100 µs for KLD to 2 ms for m.",
    ]


@pytest.mark.parametrize(
    ("margin", "verdict", "words"),
    [
        (None, "one seed", "b scored best, 2.0 points of mAP50:95 above a. With one seed"),
        (3, "unclear", "is ± 3.0, so that may be chance"),
        (1, "holds", "is ± 1.0, so the lead is clear"),
    ],
)
def test_training_leads_and_names_its_doubt(margin, verdict, words):
    leaders = {"better": "b", "worse": "a", "map50_95": {"gain": 2, "margin": margin, "verdict": verdict}}
    first, second, *_ = said([row("a", 0.9, 0.1), row("b", 0.8, 0.1)], leaders=leaders)
    assert words in first
    assert second.startswith("Apart from training, the measurements favour a.")


def test_what_was_not_measured_is_not_made_up():
    verify = {"behaviour": [{"loss": "a", "traits": {}, "figures": {"spread": "nan"}}]}
    rows = table.rows(["a", "b"], verify, {"losses": []}, {"benchmarks": []})
    assert {cell.text for cells in table.table(rows).rows for cell in cells[1:]} == {"n/a"}


def test_a_fit_of_an_earlier_release_is_weighted_like_aerial_labels():
    cases = {"ordinary": {"mean_iou": 1.0}, "square": {"mean_iou": 0.5}, "disjoint": {"mean_iou": 0.0}}
    fit = {"losses": [{"loss": "a", "step_size": 0.03, "overall": {"mean_iou": 0.5}, "cases": cases}]}
    (found,) = table.rows(["a"], {"behaviour": []}, fit, {"benchmarks": []})
    assert found.weighted_iou == pytest.approx((0.56 + 0.17 * 0.5) / (0.56 + 0.17))
    assert (found.overall_iou, found.ordinary_lr, found.weighted_lr) == (0.5, 0.03, 0.03)
