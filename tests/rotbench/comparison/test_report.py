"""One whole run of `report`, with a loss of ours, a user's, and one that crashes."""

import base64
import json
import re
import shlex
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from rotbench.checks.agreement import agreement
from rotbench.checks.child import Child, Died
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Topic
from rotbench.comparison import report, run, table
from rotbench.curves.pairs import scattered
from rotbench.losses.under_test import resolve
from rotbench.output import environment
from rotbench.output.html import as_html
from rotbench.output.tables import Document, Heading, Mark, Name, Table, as_text
from rotbench.timing.cases import Case
from tests.support import cli

HOSTILE = "<script>a&b $x^$"
LOSSES = """import ctypes

def squared(pred, target):
    return (pred - target).square().sum(1)

def crashing(pred, target):
    ctypes.string_at(0)
"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "mine.py").write_text(LOSSES)
    boxes = np.random.default_rng(0).uniform([0, 0, 40, 10, 0.3], [99, 99, 60, 20, 1], (9, 5))
    np.save(folder / "boxes.npy", boxes)
    words = ["--loss", f"{folder}/mine.py:crashing", "--loss", f"{HOSTILE}={folder}/mine.py:squared"]
    words += ["--loss", "l1", "--pdf", f"{folder}/pdf", "--figure-width", "6.9"]
    words += ["--batch", "64", "--json", f"{folder}/r.json"]
    words += ["--html", f"{folder}/r.html", "--boxes", f"{folder}/boxes.npy", "--format", "radians"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(run.FIT, "steps", 10)
        result = cli("report", *words)
    return SimpleNamespace(
        folder=folder,
        boxes=boxes,
        words=words,
        result=result,
        data=json.loads((folder / "r.json").read_text()),
        page=Page((folder / "r.html").read_text()),
    )


# One test, because each process of a parallel run would make the fixture again.
def test_a_whole_report(made):
    rows = {row["loss"]: row for row in made.data["losses"]}
    crashed, *finished = rows[f"{made.folder}/mine.py:crashing"], rows[HOSTILE], rows["l1"]

    # A crash costs only that loss's figures, and is told with its line.
    assert (made.result.exit_code, made.data["passed"], crashed["passed"]) == (1, False, False)
    assert crashed["overall_iou"] is crashed["seconds_per_pair"] is None
    assert all(row["passed"] and None not in row.values() for row in finished)
    for text in (made.result.stdout, made.page.text):
        assert "signal 11" in " ".join(text.split())
        assert "mine.py:7: ctypes.string_at(0)" in text

    # The figures are those of the user's boxes.
    pairs = scattered(0, made.boxes)
    values, overlap = ((pairs.pred - pairs.target) ** 2).sum(1), pairs.iou > 0
    for name, expected in agreement(values[overlap], pairs.iou[overlap]).items():
        assert rows[HOSTILE][name] == pytest.approx(expected)
    assert {found["overall"]["pairs"] for found in made.data["fit"]["losses"]} == {2 * len(made.boxes)}

    # The page needs no other file, and a name stays text in it and in each picture.
    assert "script" not in made.page.tags
    assert HOSTILE in made.page.text
    sources = [value for name, value in made.page.attributes if name in ("src", "srcset", "href")]
    pictures = [source.partition(",")[2] for source in sources if source.startswith("data:image/svg")]
    assert len(pictures) >= 4
    assert all(source.startswith(("#", "data:")) for source in sources)
    for picture in pictures:
        assert HOSTILE in "".join(ElementTree.fromstring(base64.b64decode(picture)).itertext())

    files = {path.name: path.read_bytes()[:4] for path in (made.folder / "pdf").iterdir()}
    assert files == {f"report-{name}.pdf": b"%PDF" for name in ("curves", "scatter", "fit", "speed")}
    assert shlex.split(made.data["repeat"]) == ["rotbench", "report", *made.words]
    saved = {name: made.data[name] for name in ("verify", "fit", "speed")}
    assert [row._asdict() | {"passed": rows[row.loss]["passed"]} for row in table.rows(rows, **saved)] == [
        *rows.values()
    ]


def test_a_job_that_hangs_is_stopped():
    with Child() as child:
        assert child.run(partial(abs, -2), timeout=0.5) == 2
        with pytest.raises(Died, match=r"was stopped after 0\.5 seconds"):
            child.run(partial(time.sleep, 60), timeout=0.5)


def test_the_timings_go_on_after_a_crash(monkeypatch):
    def run_job(job, timeout):
        if job.args[0].name == "b gradient 2":
            raise Died("exited with 3")
        return job.args[0]

    monkeypatch.setattr(run, "Child", lambda _: nullcontext(SimpleNamespace(run=run_job)))
    cases = [Case(loss, "gradient", batch) for loss in "abc" for batch in (1, 2, 3)]
    found = list(run._time(cases, run.timing.Setup(), False, 1, lambda label: None))
    assert found == [*cases[:4], run.Gap("b", "speed", "its process exited with 3", fatal=True), *cases[6:]]


@pytest.mark.parametrize(("family", "told"), [("ordinary", 1), ("zero-sided", 2)])
def test_a_loss_that_always_raises_is_told_of_once(family, told):
    raised = Check("l1", Topic.RUNS, failures=[Finding(Kind.RAISED, families={family: 1})])
    found = run.LossComparison([resolve("l1")], None, [], [raised], gaps=[run.Gap("l1", "fit", "it raised")])
    options = defaultdict(lambda: None, device="cpu", seed=0)
    document = report.document(found, None, options, environment.describe(), "")
    assert as_text(document).count("FAIL l1, ") == told


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--loss nowhere.py:fn", "nowhere.py"),
        ("--waive round", "round"),
        ("--pdf {old}/pdf", "cannot write"),
        ("--train {folder}", "experiment.json"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, named, tmp_path, monkeypatch):
    monkeypatch.delattr(run, "compare")
    (old := tmp_path / "old.html").write_text("old")
    result = cli("report", *words.format(old=old, folder=tmp_path).split(), "--html", old)
    assert (result.exit_code, len(result.stderr.splitlines()), old.read_text()) == (2, 1, "old")
    assert named in result.stderr


def test_a_users_text_stays_text_everywhere_in_a_page():
    text = """"'><img src=x onerror=alert(1)>&amp;{{7*7}}"""
    cells = [text, Mark(text, "bad"), Name(text, text)]
    blocks = [Heading(text), *cells, f"  {text}", Table(text, cells, [cells], f"{text}: {text}")]
    page = Page(as_html(Document("test", blocks, title=text)))
    assert "img" not in page.tags
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert len(re.findall(re.escape(text), page.text)) == 17
