import json
from functools import cache

import pytest

from rotbench.errors import InputError
from rotbench.losses.ablation import ablation_tables, find_ablations
from rotbench.losses.sweeps import expand_sweeps
from rotbench.losses.under_test import resolve, resolve_all
from rotbench.losses.weighted import resolve_weighted
from rotbench.output.tables import Score, displayed, plain
from rotbench.timing.cases import make_cases
from tests.support import cli

MINE = """
def fn(pred, target, power=1, mode="a", sides=(1, 1)):
    return ((pred - target).abs() ** power).sum(1)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return f"{tmp_path}/mine.py:fn"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "eel:k=10|100,lam=1/500|1/1000",
            [f"eel:k={k},lam=1/{n}" for k in (10, 100) for n in (500, 1000)],
        ),
        ("kld: tau = 1 | 2 | 1, sqrt=false@5", ["kld:tau=1,sqrt=false@5", "kld:tau=2,sqrt=false@5"]),
        ("kld@1|5", ["kld@1", "kld@5"]),
        ("kld@'1|5'", ["kld@1", "kld@5"]),
        ("Ours=a.py:f:x=1|2", ["Ours (x 1)=a.py:f:x=1", "Ours (x 2)=a.py:f:x=2"]),
        ("Ours=kld@1|5", ["Ours=kld@1", "Ours=kld@5"]),
        ("a.b:f:x=(1,2)|[3,4],y='p|q'", ["a.b:f:x=(1,2),y='p|q'", "a.b:f:x=[3,4],y='p|q'"]),
        (r"C:\me@x\a.py:f:x=1|2", [r"C:\me@x\a.py:f:x=1", r"C:\me@x\a.py:f:x=2"]),
        ("p|q=a|b.py:f:y='p|q'", ["p|q=a|b.py:f:y='p|q'"]),
    ],
)
def test_a_sweep_expands_to_every_combination(text, expected):
    assert expand_sweeps([text]) == expected
    assert expand_sweeps(expected) == expected


def test_a_sweep_may_have_256_combinations_and_no_more():
    sixteen = "|".join(map(str, range(1, 17)))
    assert len(expand_sweeps([f"eel:k={sixteen},lam={sixteen}"])) == 256
    with pytest.raises(InputError, match="272 combinations"):
        expand_sweeps([f"eel:k={sixteen}@{sixteen}|17"])
    with pytest.raises(InputError, match="limit is 256"):  # counted, and never listed
        expand_sweeps(["a.py:f:" + ",".join(f"x{i}={sixteen}" for i in range(30))])


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("eel:k=10|", "empty"),
        ("kld@1||5", "empty"),
        ("kld@1|five", "'five' is not a number"),
        ("kld@1|0", "above 0"),
        ("kld@1|1/0", "'1/0' is not a number"),
        ("kld@1/0", "divides by zero"),
        ("eel:k=1|2,lam", "NAME=VALUE"),
        ("eel:k=1|2,k=3", "twice"),
        ("eel:kk=1|2", "kk"),
        ("eel:k=10|-1", "k"),
        ("kld|gwd", "unknown loss"),
    ],
)
def test_a_bad_sweep_is_refused(text, named):
    with pytest.raises(InputError, match=named):
        resolve_weighted([text], resolve)


def test_a_weight_may_be_a_fraction():
    losses = resolve_weighted(["l1@1/5", "l1@0.2", "kld:tau=1/2@1/4|3/2"], resolve)
    assert [loss.label for loss in losses] == ["l1@0.2", "kld:tau=0.5@0.25", "kld:tau=0.5@1.5"]


def test_each_member_of_a_users_sweep_gets_its_own_parameters(mine):
    losses = resolve_all([f"{mine}:power=1|2,sides=(1,2)|(3,4),mode='a|b'"])
    assert [loss.parameters for loss in losses] == [
        {"power": power, "sides": sides, "mode": "a|b"} for power in (1, 2) for sides in ((1, 2), (3, 4))
    ]
    assert [case.loss for case in make_cases(["kld:tau=1|2"], batches=[8])] == ["kld:tau=1", "kld:tau=2"]


def tables(text):
    figures = {"A": lambda label: Score(label, len(label)), "B": str}
    return ablation_tables(find_ablations(["gwd", text], cache(resolve)), figures, "How.")


def test_two_settings_give_a_grid_for_each_figure():
    first, second = tables("eel:k=10|100,lam=1/500|1/1000")
    assert list(map(displayed, first.columns)) == ["parameter", "λ = 1/500", "λ = 1/1000"]
    assert [list(map(plain, row)) for row in first.rows] == [
        ["k = 10", "eel:lam=0.002", "eel"],
        ["k = 100", "eel:k=100,lam=0.002", "eel:k=100"],
    ]
    assert [cell.best for row in first.rows for cell in row[1:]] == [False, False, True, False]
    assert displayed(second.title) == "Ablation of k and λ in EEL: B"


def test_other_sweeps_give_a_row_for_each_combination():
    (one,), (three,) = tables("gwd@1|5"), tables("kld:tau=1|2,sqrt=true|false@1|5")
    assert [list(map(plain, row[:2])) for row in one.rows] == [["1", "gwd"], ["5", "gwd@5"]]
    assert list(map(plain, three.columns)) == ["tau", "sqrt", "weight", "A", "B"]
    assert list(map(plain, three.rows[-1][:4])) == ["2", "false", "5", "kld:tau=2,sqrt=false@5"]


def test_fit_prints_the_grid_and_a_weight_scales_the_gradient(mine, tmp_path):
    words = ["--loss", f"Ours={mine}:power=1|2@1|2", "--optimiser", "sgd", "--lr", "1e-5,2e-5"]
    result = cli("fit", *words, "--pairs", "2", "--steps", "3", "--json", str(tmp_path / "fit.json"))
    data = json.loads((tmp_path / "fit.json").read_text())
    entries = {entry["loss"]: entry for entry in data["losses"]}
    labels = {tuple(member["values"]): member["loss"] for member in data["sweeps"][0]["members"]}
    once, twice = entries[labels["2", "1"]], entries[labels["2", "2"]]
    assert once["search"][1]["mean_iou"] == pytest.approx(twice["search"][0]["mean_iou"], rel=1e-9)
    assert once["search"][0]["mean_iou"] != twice["search"][0]["mean_iou"]
    grid = result.stdout.partition("Ablation of power and weight in Ours: mean IoU")[2]
    row = next(line for line in grid.splitlines() if line.startswith("power = 2"))
    assert row.split()[3::2] == [f"{entry['overall']['mean_iou']:.3f}" for entry in (once, twice)]
