import re
import shutil
import string
import subprocess

import pytest

from rotbench.output.formats import as_markdown
from rotbench.output.html import as_html
from rotbench.output.latex import as_latex, escaped
from rotbench.output.tables import Document, Mark, Name, Score, Table

needs_latex = pytest.mark.skipif(
    not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs pdflatex and pdftotext"
)
PAPER = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
PAPER += r"\begin{document}\input{tables}Afterwards\end{document}"


def latex(*blocks):
    return as_latex(Document("test", list(blocks)))


def compiled(folder, tables, main="tables"):
    """The text of the pages."""
    (folder / "tables.tex").write_text(tables, encoding="utf-8")
    (folder / "paper.tex").write_text(PAPER)
    words = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", main]
    run = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout[-1000:]
    assert "Overfull" not in run.stdout
    assert "too large" not in run.stdout
    return subprocess.check_output(["pdftotext", "-layout", f"{main}.pdf", "-"], cwd=folder, text=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a_b 5% & #1 $x {y}", r"a\_b 5\% \& \#1 \$x \{y\}"),
        (r"\bf ~^", r"{\textbackslash}bf {\textasciitilde}{\textasciicircum}"),
        ("[a]* --- ''", "{[}a{]}{*} -{}-{}- '{}'"),
        ("±×−µθ<>|", r"$\pm$$\times$$-$$\mu$$\theta$$<$$>$\textbar{}"),
        ("e\u0301 中\n\nx", r"\'e {[}U+4E2D{]} x"),
    ],
)
def test_text_stays_text(text, expected):
    assert escaped(text) == expected


def test_a_table_has_display_names_minus_signs_and_one_spread_under_another():
    rows = [[Name("kld", "KLD"), "-1.5", "7 ± 2"], ["  a -1", Mark("none", "bad"), "9 ± 12"]]
    lines = latex("first\nsecond", Table("Title", ["loss", "a", "b"], rows, "A note.")).splitlines()
    assert r"KLD & $-$1.5 & 7 $\pm$ \rlap{2}\hphantom{12} \\" in lines
    assert r"\quad a -1 & \textit{none} & 9 $\pm$ \rlap{12}\hphantom{12} \\" in lines
    assert r"\caption{Title. A note.}\label{tab:test-1}" in lines
    assert {"% first", "% second"} < set(lines)
    lines = latex(Table("Title", ["loss", "a", "b"], rows, "a: one.\nb: two.")).splitlines()
    assert {r"\caption{Title.}\label{tab:test-1}", r"a: one.\par", r"b: two.\par"} < set(lines)


@needs_latex
def test_any_text_compiles_by_itself(tmp_path):
    letters = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300)])) + "中😀\udc80"
    rows = [[sign + "a", sign] for sign in string.punctuation]
    rows += [[letters[i : i + 8], ""] for i in range(0, len(letters), 8)]
    rows += [[r"\textbf{x} 5% <a> b--c", "[1]\n*2"]]
    signs = string.punctuation + "\r\n\n"
    text = compiled(tmp_path, latex(signs, Table(signs, [signs, "[b]"], rows, signs)))
    assert r"\textbf{x} 5% <a> b--c" in text


@needs_latex
def test_wide_and_long_tables_stay_on_the_pages_of_a_paper(tmp_path):
    wide = Table("Wide", ["a long heading"] * 14, [["0.123 ± 0.456"] * 14], "A long note. " * 100)
    wordy = Table("Wordy", ["a", "b"], [["word " * 60, "x" * 200]] * 8, labels=2)
    long = Table("Long", ["a"], [[f"row{i}"] for i in range(2000)])
    text = compiled(tmp_path, latex(wide, wordy, long, Table("Empty", ["a"], [])), "paper")
    assert text.count("row") == 2000
    assert "Afterwards" in text


@pytest.mark.parametrize(
    ("compare", "expected"),
    [("column", ["c", "d", "f"]), ("row", ["b", "d", "f"]), ("table", ["d", "f"])],
)
def test_the_best_scores_are_bold(compare, expected):
    rows = [
        [Score("a", 1), Score("b", 2)],
        [Score("c", 3), Score("d", 4)],
        [Score("e", 0), Score("f", 4, "r")],
    ]
    document = Document("test", [Table("Title", ["x", "y"], rows, compare=compare)])
    assert re.findall(r"selectfont (\w)}", as_latex(document)) == expected
    assert re.findall(r"\*\*(\w)\*\*", as_markdown(document)) == expected
    assert re.findall(r'class="best[^>]*>(\w)', as_html(document)) == expected


def test_no_score_is_bold_if_all_are_tied():
    assert "selectfont" not in latex(Table("Title", ["x"], [[Score("1", 1)], [Score("1", 1)]]))
