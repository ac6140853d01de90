"""How often the gate is right: on unchanged code and on a planted 1.5× slowdown, quiet and with a core busy.

Each trial is a new process, and the baseline is recorded anew every five trials.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table

TRIALS = 20
_OWN_LOSS = "def loss(pred, target):\n    return (pred - target).square().sum(1).log1p()\n"
_CASES = ["--loss", "kld", "--loss", "eel", "--loss", "own.py:loss", "--batch", "512,16384", "--tsize", "16"]
# The gate, with every call of one case made half as long again.
_SLOWED = """
import time
from rotbench.cli import main
from rotbench.timing.gate import judge

def slowed(work):
    def call():
        start = time.perf_counter()
        result = work()
        end = start + 1.5 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result
    return call

def prepare(case, setup, real=judge.prepare):
    prepared = real(case, setup)
    if case.name == {victim!r}:
        prepared.providers[judge.OURS] = slowed(prepared.providers[judge.OURS])
    return prepared

judge.prepare = prepare
main()
"""


def _python(folder: str, *words: str) -> int:
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, check=False).returncode


def _trials(folder: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for trial in range(TRIALS):
        if trial % 5 == 0:
            _python(folder, "-m", "rotbench", "speed", *_CASES, "--against", "none", "--json", "base.json")
        counts["false alarms"] += _python(folder, "-m", "rotbench", "gate", "base.json") != 0
        names = sorted(
            {entry["group"] for entry in json.loads(Path(folder, "base.json").read_bytes())["benchmarks"]}
        )
        victim = names[trial % len(names)]
        _python(folder, "-c", _SLOWED.format(victim=victim), "gate", "base.json", "--json", "out.json")
        verdicts = json.loads(Path(folder, "out.json").read_bytes())["verdicts"]
        counts["caught"] += [verdict["case"] for verdict in verdicts if verdict["status"] == "slower"] == [
            victim
        ]
        Path(folder, "out.json").unlink()
        print(trial, victim, dict(counts), file=sys.stderr)
    return counts


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "own.py").write_text(_OWN_LOSS)
        for machine, neighbour in (("quiet", "pass"), ("one core busy", "while True: pass")):
            with subprocess.Popen([sys.executable, "-c", neighbour]) as busy:
                try:
                    found = _trials(scratch)
                finally:
                    busy.kill()
            rows.append([machine, *(f"{found[key]} of {TRIALS}" for key in ("false alarms", "caught"))])
    table = Table(
        "Six cases, of which each is slowed in turn", ["machine", "false alarms", "slowdowns caught"], rows
    )
    print(as_markdown(Document("gate trials", [environment.headline(environment.describe()), table])), end="")
