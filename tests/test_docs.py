"""The manual's recipe for a new loss works, and its links lead somewhere."""

import re
import textwrap

import pytest

from tests.support import ROOT, copy_of_the_source, python
from tools.docs import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return [
        textwrap.dedent(code) for code in re.findall(r"```python\n(.*?) *```", page.read_text(), flags=re.S)
    ]


def test_adding_a_loss_takes_three_steps(tmp_path):
    reference, formula, record = examples(ROOT / "docs/explanation/architecture.md")
    copy_of_the_source(tmp_path)
    for package, module, code in (
        ("reference/rotref", "offset", reference),
        ("kernels/rotloss", "losses/offset", formula),
    ):
        (tmp_path / package / f"{module}.py").write_text(code)
        with (tmp_path / package / "__init__.py").open("a") as exports:
            exports.write(
                f"from .{module.replace('/', '.')} import offset_loss\n__all__.append('offset_loss')\n"
            )
    catalogue = tmp_path / "rotbench" / "losses" / "catalogue.py"
    catalogue.write_text(catalogue.read_text().replace("_RECORDS = (", f"_RECORDS = ({record},"))
    for words in (["verify", "--pairs", 20, "--backend", "cpu"], ["speed", "--batch", 16]):
        run = python("-m", "rotbench", *words, "--loss", "offset:gain=2", root=tmp_path)
        assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", commands.on_page_markdown(target.read_text()), flags=re.M)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}
