"""Tasks that run in child processes."""

import rotbench
from rotbench.checks.records import Settings, Topic
from rotbench.checks.scheduler import Job, Place, run_jobs
from rotbench.checks.tasks import Task, run
from rotbench.losses.under_test import resolve

SOURCE = """
import ctypes

def crashes(pred, target):
    return ctypes.string_at(0)

def correct(pred, target):
    return (pred - target).square().sum(1)
"""


def test_a_crash_fails_its_own_check_and_the_next_task_still_runs(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    tasks = [Task(resolve(f"{path}:{name}"), Topic.RUNS) for name in ("crashes", "correct")]
    labels = []
    results = run_jobs(
        [Job(Place.ANY_CHILD, tasks)], Settings(pairs=2), lambda label, *_: labels.append(label)
    )
    (failure,) = results[tasks[0]][0].failures
    assert "signal 11" in failure.got
    assert "string_at" in failure.where
    assert results[tasks[1]][0].status == "pass"
    assert labels == [task.activity for task in tasks]


def test_the_tasks_that_children_run_never_touch_the_gpu():
    # No machine has this device, so any use of it would fail the check.
    settings, loss = Settings(pairs=2, device="cuda:99"), resolve("l1")
    for task in (Task(loss, Topic.REFERENCE), Task(loss, Topic.KERNEL, "cpu", "float32")):
        assert [check.status for check in run(task, settings)] == ["pass"]


def test_the_progress_display_says_compiling_only_in_the_check_that_compiles():
    labels = []
    rotbench.verify("l1", backend="cpu", pairs=2, progress=lambda label, *_: labels.append(label))
    assert labels == ["l1: reference", "l1: cpu float32", "l1: cpu float64", "l1: checks and traits"]
    assert Task(resolve("l1"), Topic.COMPILE).activity == "l1: compiling for GPUs"
