"""Each page's examples run, in order, at small sizes; and its generated tables agree with results/.

A Python block that begins `# name.py` is saved as that file. A command whose comment says that it
"fails" must exit with 1. `<!-- not run: why -->` before a block leaves it out.
"""

import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import ROOT, cli
from tools import figures

BLOCK = re.compile(r"(<!-- not run.*-->\s*)?^ *```(\w*)\n((?s:.*?)) *```", re.M)
NEEDS_DATA_OR_A_GPU = re.compile(r"--boxes|--data|--device[ =]cuda|rotbench score|read_boxes|\.cuda\(|\"cuda")
NEEDS_A_FRAMEWORK = re.compile(r"ultralytics|YOLO|mmrotate|mmcv")
STAND_IN = "def {name}(pred, target, **parameters):\n    return (pred - target).square().sum(1)\n\n\n"
# Options that make a command quick. Being last, they override the page's.
SMALL = {
    "verify": "--pairs 20",
    "speed": "--batch 16 --tsize 8",
    "gate": "--threshold 10000%",
    "fit": "--pairs 5 --steps 3",
    "train": "--scenes 2 --epochs 1 --seeds 1",
}
SLOW = re.compile(r"rotbench (train|speed.*compile)|torch\.compile")


def examples(page):
    """Its Python blocks and rotbench commands, as (kind, text)."""
    for left_out, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            found = [("python", textwrap.dedent(text))]
        else:
            lines = re.findall(r"^ *(?:\$ )?(rotbench .*)", text.replace("\\\n", ""), flags=re.M)
            found = [("command", line) for line in lines]
        for kind, code in found:
            if not (left_out or NEEDS_DATA_OR_A_GPU.search(code) or NEEDS_A_FRAMEWORK.search(code)):
                yield kind, code


def run_command(line):
    _, command, *words = shlex.split(line, comments=True)
    for file, name in re.findall(r"([\w/]+\.py):(\w+)", line.partition(" #")[0]):
        if not Path(file).exists():
            Path(file).write_text(STAND_IN.format(name=name))
    if command in ("verify", "speed", "fit", "curves") and "--loss" not in words:
        words += ["--loss", "l1"]
    if command == "verify" and "--backend" not in words:
        words += ["--backend", "cpu"]
    result = cli(command, *words, *SMALL.get(command, "").split())
    assert result.exit_code == ("fails" in line.partition(" #")[2]), f"{line}\n{result.output}"


def forget_module(path):
    """Let the next example load the file again, as a new process would."""
    sys.modules.pop(path.stem, None)
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            del sys.modules[name]


def pages():
    for page in figures.PAGES:
        # test_docs.py puts the three parts of the new loss in architecture.md where they belong.
        if page.name != "architecture.md" and (found := list(examples(page))):
            marks = [pytest.mark.thorough] if any(SLOW.search(code) for _, code in found) else []
            yield pytest.param(found, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("found", list(pages()))
def test_the_examples_run(found, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    names = {}
    for number, (kind, code) in enumerate(found):
        if kind == "command":
            run_command(code)
        elif file := re.match(r"# (\w+)\.py\b", code):
            Path(f"{file[1]}.py").write_text(code, encoding="utf-8")
            forget_module(tmp_path / f"{file[1]}.py")
        else:
            Path(f"example_{number}.py").write_text(code, encoding="utf-8")
            names = runpy.run_path(f"example_{number}.py", names, "__main__")


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_generated_tables_agree_with_the_results(page):
    assert figures.refreshed(page) == page.read_text(encoding="utf-8"), "run `python tools/figures.py`"
