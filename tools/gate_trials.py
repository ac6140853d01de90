"""How often `gate --base` is right on a busy machine: python tools/gate_trials.py > results/gate-trials.md

The kernels' trials need a clean working tree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import median
from typing import Any

from click.testing import CliRunner

from rotbench import cli
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table

ROOT = Path(__file__).parent.parent
# The slowdown is real work: the same term is computed nine times in place of eight.
_LOSS = """
def loss(pred, target):
    return sum((pred - target).square().sum(1).log1p() for _ in range({terms})) / {terms}
"""
_OWN_CASE = ["--loss", "own.py:loss", "--batch", "512"]


def _repository(folder: Path, terms: int) -> Path:
    """Commit the loss with eight terms, and leave it in the working tree with `terms`."""
    folder.mkdir()
    (folder / "own.py").write_text(_LOSS.format(terms=8))
    identity = ["-c", "user.name=trials", "-c", "user.email=trials@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Add a loss"]):
        subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True)
    (folder / "own.py").write_text(_LOSS.format(terms=terms))
    return folder


def _trial(folder: Path, words: list[str], report: Path) -> dict[str, Any]:
    report.unlink(missing_ok=True)
    with chdir(folder):
        CliRunner().invoke(
            cli.main,
            ["gate", "--base=HEAD", "--compare=time", "--device=cpu", *words, f"--json={report}"],
            catch_exceptions=False,
        )
    trial = json.loads(report.read_bytes()) | {"load": os.getloadavg()[0]}
    shown = [(x["status"], x["ratio"] and round(x["ratio"], 3), x["measurements"]) for x in trial["verdicts"]]
    print(folder.name, shown, f"load {trial['load']:.1f}", file=sys.stderr)
    return trial


def _row(change: str, trials: list[dict[str, Any]]) -> list[str]:
    ratios = [verdict["ratio"] for trial in trials for verdict in trial["verdicts"] if verdict["ratio"]]
    loads = [trial["load"] for trial in trials]
    return [
        change,
        f"{trials[0]['threshold']:.0%}",
        f"{sum(not trial['passed'] for trial in trials)} of {len(trials)}",
        f"{median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{median(x['measurements'] for trial in trials for x in trial['verdicts']):g}",
        f"{median(loads):.1f} ({min(loads):.1f} to {max(loads):.1f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=100, help="trials on a user's unchanged loss")
    parser.add_argument("--slowed", type=int, default=20, help="trials with a slowdown")
    parser.add_argument("--kernels", type=int, default=10, help="trials on this project's unchanged kld")
    parser.add_argument("--no-spin", action="store_true", help="other work already keeps the machine busy")
    given = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not given.no_spin:
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        slowed, unchanged = _repository(scratch / "slowed", 9), _repository(scratch / "unchanged", 8)
        plans = [
            ("a user's loss is 1.10× slower", given.slowed, slowed, [*_OWN_CASE, "--threshold=5%"]),
            ("none, in a user's loss", given.unchanged, unchanged, _OWN_CASE),
            ("none, in kld on 512 and 16,384 pairs", given.kernels, ROOT, ["--loss", "kld"]),
        ]
        pool = stack.enter_context(ProcessPoolExecutor(1, max_tasks_per_child=10))
        rows = [
            _row(
                change,
                [pool.submit(_trial, folder, words, scratch / "trial.json").result() for _ in range(count)],
            )
            for change, count, folder, words in plans
            if count
        ]
    columns = [
        "change",
        "threshold",
        "runs that failed",
        "measured ratio",
        "measurements per case",
        "load average",
    ]
    busy = "Other jobs ran" if given.no_spin else "Another process ran a busy loop"
    note = (
        "Each run compares the times of the working tree and HEAD, with new processes for both versions. "
        "To save time, those are forked from one parent for every ten runs. The user's loss is plain "
        "PyTorch on 512 pairs. Its slower version adds up nine equal terms in place of eight, which with "
        f"the fixed cost of a call is about 1.10× the time. {busy} on the same {os.cpu_count()} cores "
        "meanwhile. Figures are medians, with the range in brackets."
    )
    table = Table("On a busy machine", columns, rows, note)
    print(as_markdown(Document("gate trials", [environment.headline(environment.describe()), table])), end="")


if __name__ == "__main__":
    main()
