"""Tables and figures go into a paper unchanged."""

import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.text import Text
from PIL import Image

from rotbench.cli import main
from rotbench.curves import measure, pairs
from rotbench.curves.plots.sweeps import draw_sweeps
from rotbench.losses.under_test import resolve_all
from rotbench.output import canvas
from rotbench.output.narrow import for_print

FIT = "fit --loss kld:tau=1|2,alpha=1|2 --pairs 2 --steps 2 --lr 0.1 --device cpu"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words):
    return CliRunner().invoke(main, words.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "labels", "first_caption"),
    [
        ("--table 2", ["tab:fit-2"], "Mean IoU at the end"),
        ("--table 2 --label tab:mine", ["tab:mine"], "Mean IoU at the end"),
        ("--table ABLATION --label t", ["t-1", "t-2", "t-3"], "Ablation of"),
        ("--table median --table 1", ["tab:fit-5", "tab:fit-1"], "Median steps"),
    ],
)
def test_tables_are_chosen_by_position_or_title(words, labels, first_caption):
    assert run(f"{FIT} --latex out.tex {words}").exit_code == 0
    latex = Path("out.tex").read_text()
    assert re.findall(r"\\label{(.*?)}", latex) == labels
    assert re.search(r"\\caption{(.*)", latex)[1].startswith(first_caption)
    assert "% rotbench fit" not in latex


def test_a_wrong_table_lists_the_choices_and_keeps_the_other_results():
    Path("out.tex").write_text("earlier")
    result = run(f"{FIT} --latex out.tex --json out.json --table 99")
    assert result.exit_code == 2
    assert "  2  Mean IoU at the end" in result.stderr
    assert Path("out.tex").read_text() == "earlier"
    assert Path("out.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--table 1", "add --latex"),
        ("--latex out.tex --label a}b", "only letters"),
        ("--plot out.png --figure-width nan", "inches"),
        ("--figure-width 3.3", "add --plot"),
    ],
)
def test_bad_options_are_refused_before_the_run(words, message):
    result = run(f"{FIT} {words}")
    assert (result.exit_code, result.stdout, list(Path().iterdir())) == (2, "", [])
    assert message in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "verify --pairs 4 --like {folder}/mine.py:loss",
        "speed --batch 8 --against eager --like {folder}/mine.py:loss",
        "fit --pairs 2 --steps 2 --lr 0.1",
    ],
)
def test_tables_do_not_name_the_folders_of_their_author(command, tmp_path):
    folder = tmp_path / "alice"
    folder.mkdir()
    (folder / "mine.py").write_text("def loss(pred, target):\n    return (pred - target).square().sum(1)\n")
    (folder / "boxes.csv").write_text("cx,cy,w,h,theta\n5,5,30,10,0.4\n")
    given = f"--loss {folder}/mine.py:loss --boxes {folder}/boxes.csv --device cpu --latex out.tex"
    assert "alice" in run(f"{command.format(folder=folder)} {given}").stdout
    printed = [line for line in Path("out.tex").read_text().splitlines() if not line.startswith("%")]
    assert any("boxes.csv" in line for line in printed)
    assert not any("alice" in line for line in printed)


@pytest.mark.parametrize(
    "losses", [["kld", "l1"], ["l1:relative=false", *(f"kld:tau={i}" for i in range(8))]]
)
def test_a_figure_for_one_column_keeps_its_text_readable_and_inside(losses):
    target = np.array(pairs.DEFAULT_TARGET)
    series = pairs.sweeps(target)[:2]
    figure = for_print(draw_sweeps(series, measure.measure(resolve_all(losses), series), target), 3.3)
    canvas.render(figure, "png")
    assert figure.get_figwidth() == 3.3
    assert figure.get_tightbbox().x0 >= 0
    assert figure.get_tightbbox().x1 <= 3.3
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {7}
    assert all(axes.get_title() and axes.get_xlabel() for axes in figure.axes)
    assert len(figure.legends[0].texts) == len(losses) + 1


def test_the_width_applies_to_the_saved_file():
    assert run("curves --loss eel --masks masks.png --figure-width 3.3 --device cpu").exit_code == 0
    assert Image.open("masks.png").width == 990
