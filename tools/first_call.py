"""Time each loss's first call in a new process, after imports: with no cache, then with one."""

import os
import subprocess
import sys
import tempfile

from rotbench.losses.catalogue import RECORDS
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table

_SCRIPT = """
import time, torch, rotloss
target = torch.rand(512, 5) + 1
pred = (target + 0.1).requires_grad_()
start = time.perf_counter()
rotloss.{name}_loss(pred, target).backward()
print(time.perf_counter() - start)
"""


def _seconds(name: str, cache: str) -> str:
    command = [sys.executable, "-c", _SCRIPT.format(name=name)]
    return f"{float(subprocess.check_output(command, env=os.environ | {'ROTLOSS_CACHE_DIR': cache})):.3f} s"


if __name__ == "__main__":
    rows = []
    for loss in RECORDS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([loss, _seconds(loss, folder), _seconds(loss, folder)])
    table = Table("First call in a new process", ["loss", "no cache", "cache"], rows)
    print(as_markdown(Document("first call", [environment.headline(environment.describe()), table])), end="")
