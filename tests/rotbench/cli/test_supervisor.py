"""No way of ending looks like a pass, and a signal to the program reaches the work."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, cli, python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# The real entry point with a command of its own, which spares each case the import of PyTorch.
PROGRAM = """
import atexit, ctypes, os, sys, time, click
from rotbench.cli import main, supervisor
@click.command()
def command():
    supervisor.note_step("my_loss: gradient")
    {}
main.get_command = lambda *_: command
sys.argv[1:] = ["any"]
main()
"""


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("pass", 0, ""),
        ("sys.exit()", 1, "sys.exit(None)"),
        ("sys.exit(256)", 1, "sys.exit(256)"),
        ("os._exit(0)", 1, "exited with 0 before the run had finished, at my_loss: gradient"),
        ("ctypes.CDLL(None).exit(0)", 1, "exited with 0"),
        ("os.execv(sys.executable, [sys.executable, '-c', ''])", 1, "exited with 0"),
        ("os.kill(os.getpid(), 9)", 1, "signal 9"),
        ("atexit.register(os._exit, 0); click.get_current_context().exit(1)", 1, ""),
        ("atexit.register(os._exit, 0); 1 / 0", 1, "ZeroDivisionError"),
        ("atexit.register(os._exit, 3)", 1, "after its report"),
    ],
)
def test_only_a_finished_run_passes(ending, status, words):
    run = python("-c", PROGRAM.format(ending))
    assert run.returncode == status
    assert words in run.stderr


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", -15), ("SIGKILL", -9)])
def test_a_signal_ends_the_work_too(name, status):
    program = "import signal; signal.signal(2, signal.default_int_handler)"
    program += PROGRAM.format("print('started', flush=True); time.sleep(60)")
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(getattr(signal, name))
        run.communicate(timeout=20)  # until the child, too, has closed the pipe
    assert run.returncode == status


@pytest.mark.parametrize("command", ["verify --pairs 2", "speed --batch 8", "fit", "curves"])
def test_a_loss_that_exits_fails_every_command(command, tmp_path, monkeypatch):
    (tmp_path / "leaves.py").write_text("import sys\ndef loss(pred, target):\n    sys.exit()\n")
    monkeypatch.chdir(tmp_path)
    result = cli(*command.split(), "--loss", "leaves.py:loss")
    assert result.exit_code in (1, 2)
    assert "sys.exit()" in result.output


def test_a_run_that_dies_leaves_no_earlier_pass_and_bad_usage_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text("import os\nos._exit(0)\n")
    monkeypatch.chdir(tmp_path)
    reports = [tmp_path / f"old.{kind}" for kind in ("json", "markdown", "csv")]
    outputs = [f"--{path.suffix[1:]}={path}" for path in reports]
    for path in reports:
        path.write_text("PASS")
    before = [(path.read_text(), path.stat().st_mtime_ns) for path in reports]
    assert cli("verify", "--loss", "absent.py:loss", *outputs).exit_code == 2
    assert [(path.read_text(), path.stat().st_mtime_ns) for path in reports] == before

    assert python("-m", "rotbench", "verify", f"--loss={tmp_path}/dies.py:loss", *outputs).returncode == 1
    assert all("finished" in path.read_text() and "PASS" not in path.read_text() for path in reports)
    assert '"passed": false' in reports[0].read_text()


THREADS_OF_A_COMMAND = """
from rotbench.cli.supervisor import supervised

with supervised():
    import torch
    from rotloss.cpu import jobs, threads

    torch.set_num_threads(2)
    threads._run_on_team, job = lambda *_: None, [0] * 3
    threads.run(lambda job: None, job, shared=True)
    print(job[jobs.THREADS])
"""


def test_a_command_keeps_all_its_threads():
    assert python("-c", THREADS_OF_A_COMMAND).stdout.strip() == "2"
