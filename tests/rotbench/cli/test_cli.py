"""What all commands share: errors on one line, and files that are whole and inert."""

import csv
import io
import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from rotbench.cli import COMMANDS, main
from rotbench.errors import InputError
from rotbench.losses.catalogue import RECORDS
from rotbench.output.files import write_atomically
from rotbench.output.formats import as_csv, as_json, as_markdown
from rotbench.output.tables import Document, Table, as_text, show
from tests.support import ROOT, cli, python


def test_help_loads_nothing_heavy():
    for words in ([], *([command] for command in COMMANDS)):
        run = python("-X", "importtime", "-m", "rotbench", *words, "--help")
        assert run.stdout.startswith("Usage: rotbench")
        assert not {line.split()[-1] for line in run.stderr.splitlines()} & {
            "torch",
            "numpy",
            "rich",
            "matplotlib",
        }


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("verfy", ["verfy", "verify", "speed"]),
        ("verify --loss kdl", ["kdl", "kld", "eel"]),
        ("verify --loss kdl:tau=1", ["kdl", "kld"]),
        ("verify --loss kld:tao=1", ["tao", "tau", "sqrt"]),
        ("verify --loss kld:tau", ["tau", "NAME=VALUE"]),
        ("verify --loss kld:tau=x", ["tau", "'x'", "number"]),
        ("verify --loss kld:tau=1,tau=2", ["tau", "twice"]),
        ("verify --loss kld:sqrt=maybe", ["sqrt", "maybe", "True"]),
        ("verify --loss kld:fun=log", ["'log'", "log1p"]),
        ("verify --loss eel:tsize=7.5", ["tsize", "7.5"]),
        ("verify --loss nowhere.py:fn", ["nowhere.py"]),
        ("verify --loss nowhere.module:fn", ["nowhere.module"]),
        ("verify --loss math:nothing", ["nothing", "acos"]),
        ("verify --loss math:pi", ["not a function"]),
        ("verify --backend gpu", ["gpu", "triton"]),
        ("verify --device tpu", ["tpu", "cpu"]),
        ("verify --tsize 7", ["7", "512"]),
        ("verify --pairs 0", ["--pairs"]),
        ("verify --seed -1", ["--seed"]),
        ("verify --expect nice", ["nice", "continuous"]),
        ("verify --expect zero,not-zero", ["both"]),
        ("verify --waive round", ["round", "zero-sided", "dead rows"]),
        ("verify --waive ordinary", ["cannot be waived"]),
        ("verify --loss A=kld --loss A=gwd", ["two losses", "A"]),
        (f"verify --loss {'x' * 5000}.py:fn", ["no file"]),
        (f"verify --boxes {'x' * 5000}", ["x"]),
        (f"list --json {'x' * 5000}", ["too long"]),
        (f"list --json new/{'x' * 300}", ["too long"]),
        (f"list --json {ROOT}/pyproject.toml/out.json", ["cannot write"]),
        ("verify --like kld", ["--loss"]),
        ("verify --los kld", ["--los", "--loss"]),
        ("speed --tsize 50,600", ["600", "512"]),
        ("speed --batch 2,048", ["separator"]),
        ("speed --batch 99999999999", ["99999999999"]),
        ("speed --call pairwise --batch 50000", ["20000"]),
        ("speed --against tensorflow", ["tensorflow", "compile"]),
        ("speed --backend triton --device cpu", ["interpreter"]),
        ("speed --plot out.gif", ["gif"]),
        ("list --json out --csv out", ["--json", "--csv"]),
        ("list --json .", ["directory"]),
    ],
    ids=lambda words: words[:40] if isinstance(words, str) else "",
)
def test_a_mistake_gets_one_line_that_names_it(words, named):
    result = cli(*words.split())
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert all(word in result.stderr for word in named), result.stderr


def test_list_in_every_format(tmp_path):
    paths = {name: tmp_path / "new" / name for name in ("json", "markdown", "csv")}
    result = cli("list", *(word for name, path in paths.items() for word in (f"--{name}", path)))
    for text in (result.stdout, *(path.read_text() for path in paths.values())):
        assert all(name in text for name in RECORDS)
    assert "tsize=50 k=10 lam=0.001 beta=1/9" in result.stdout


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "result"
    path.write_text("old")

    def full(self, data):
        self.write_text("ne")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", full)
    with pytest.raises(InputError, match="No space"):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    path = tmp_path / ("x" * 255)
    path.touch()
    path.chmod(mode)
    write_atomically(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_any_encoding_can_show_the_output(encoding):
    for words in (["list"], ["--help"], *([command, "--help"] for command in COMMANDS)):
        result = CliRunner(charset=encoding).invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0
        assert "\\" not in result.output  # each of our own symbols has a spelling in ASCII


def test_the_real_standard_output_may_take_only_ascii():
    assert "-ln IoU" in python("-m", "rotbench", "list", PYTHONIOENCODING="ascii").stdout


def test_a_wide_table_is_folded_to_100_columns():
    lines = as_text(Document("test", [Table("t", ["a", "b"], [["x" * 150, "y " * 80]])])).splitlines()
    assert max(map(len, lines)) <= 100
    assert sum(line.count("x") for line in lines) == 150


def test_standard_output_is_written_to_and_not_replaced(capfd):
    print("old", flush=True)
    write_atomically(Path("/dev/stdout"), "new")
    assert capfd.readouterr().out == "old\nnew"


def test_a_users_text_stays_text(capsys):
    text = "=1|[bold]<b>\x1b[2J"
    document = Document("test", [Table("t", ["a"], [[text]])], [{"a": text, "b": -1.5}], {"x": [math.nan]})
    assert list(csv.reader(io.StringIO(as_csv(document))))[1] == [f"'{text}", "-1.5"]
    assert r"| =1\|\[bold\]\<b\> \[2J |" in as_markdown(document)
    assert json.loads(as_json(document))["x"] == ["nan"]
    show(document)
    assert "=1|[bold]<b> [2J" in capsys.readouterr().out
