"""How often the gate is right, with one core kept busy: python tools/gate_trials.py > results/gate-trials.md

Each trial is a new process, and the baseline is recorded anew every ten trials.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table

SLOWDOWN = 5 / 4
_OWN_LOSS = "def loss(pred, target):\n    return (pred - target).square().sum(1).log1p()\n"
_CASES = ["--loss", "kld", "--loss", "eel", "--loss", "own.py:loss", "--batch", "2048", "--tsize", "16"]
_NAMES = ["kld gradient 2048", "eel tsize=16 gradient 2048", "own.py:loss gradient 2048"]
# The gate, with one case doing the work of five calls for every four.
_SLOWED = """
from rotbench.cli import main
from rotbench.timing.gate import judge

def time_slowed(verdict, work, *rest, real=judge._time):
    if verdict.recorded.case.name != {victim!r}:
        return real(verdict, work, *rest)
    if not verdict.looks:
        then = verdict.recorded
        verdict.recorded = then._replace(
            seconds=4 * then.seconds,
            serial_seconds=4 * then.serial_seconds,
            relative_mean=then.relative_mean and 4 * then.relative_mean,
        )
    real(verdict, lambda: [work() and None for _ in range(5)], *rest)

judge._time = time_slowed
main()
"""


def _python(folder: Path, *words: str) -> int:
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, check=False).returncode


def _series(threshold: str, factor: float, trials: range) -> list[list[dict[str, Any]]]:
    """Trials against one baseline. Of each: all the verdicts, or with a slowdown that of the slowed case."""
    runs = []
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("own.py").write_text(_OWN_LOSS)
        assert not _python(folder, "-m", "rotbench", "speed", *_CASES, "--against=none", "--json=base.json")
        for trial in trials:
            victim = _NAMES[trial % len(_NAMES)] if factor > 1 else None
            program = ["-c", _SLOWED.format(victim=victim)] if victim else ["-m", "rotbench"]
            _python(folder, *program, "gate", "base.json", "--threshold", threshold, f"--json={trial}.json")
            verdicts = json.loads((folder / f"{trial}.json").read_bytes())["verdicts"]
            print(
                trial, victim, [(x["status"], round(x["ratio"] or 0, 2)) for x in verdicts], file=sys.stderr
            )
            runs.append([verdict for verdict in verdicts if victim in (None, verdict["case"])])
    return runs


def _row(jobs: int, trials: int, threshold: str, factor: float) -> list[str]:
    parts = [range(trials)[start : start + 10] for start in range(0, trials, 10)]
    with ThreadPoolExecutor(jobs) as pool:
        runs = [run for series in pool.map(partial(_series, threshold, factor), parts) for run in series]
    failed = sum(any(verdict["status"] not in ("ok", "faster") for verdict in run) for run in runs)
    ratios = [verdict["ratio"] for run in runs for verdict in run if verdict["ratio"]]
    change = f"one case {factor}× slower" if factor > 1 else "none"
    return [change, threshold, f"{failed} of {trials}", f"{min(ratios):.2f} to {max(ratios):.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=100, help="trials on unchanged code")
    parser.add_argument("--slowed", type=int, default=20, help="trials with a slowdown")
    parser.add_argument(
        "--jobs", type=int, default=1, help="trials at once, in place of the spinning process"
    )
    given = parser.parse_args()
    plans = [(given.slowed, "10%", SLOWDOWN), (given.unchanged, "25%", 1)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass" * (given.jobs == 1)]) as neighbour:
        try:
            rows = [_row(given.jobs, *plan) for plan in plans if plan[0]]
        finally:
            neighbour.kill()
    columns = ["change", "threshold", "runs that the gate failed", "time over the baseline's"]
    busy = f"Up to {given.jobs} trials ran at once" if given.jobs > 1 else "One process spun throughout"
    note = (
        f"The cases are {', '.join(_NAMES)}. Each is slowed in turn. {busy}, "
        f"and the load average of the last 15 minutes was {os.getloadavg()[2]:.1f} on {os.cpu_count()} cores."
    )
    table = Table("With a core busy", columns, rows, note)
    print(as_markdown(Document("gate trials", [environment.headline(environment.describe()), table])), end="")
