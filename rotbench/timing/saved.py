"""The JSON of `speed`. It has pytest-benchmark's layout, with rotbench's own fields under extra_info."""

import json
import math
import platform
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rotbench.annotations.records import RULES
from rotbench.errors import InputError
from rotbench.migration import migrate_baseline
from rotbench.output.formats import FORMAT_VERSION
from rotbench.timing import calibration, fingerprint
from rotbench.timing.cases import CALLS, Case, largest_batch
from rotbench.timing.clock import Samples
from rotbench.timing.fingerprint import Fingerprint
from rotbench.timing.graphs import COPY, KERNEL
from rotbench.timing.measure import SERIAL, Measurement
from rotbench.timing.repository import commit_info
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS

_LARGEST_FILE = 2**28


def _stats(samples: Samples) -> dict[str, Any]:
    seconds = np.array(samples.seconds)
    q1, median, q3 = np.percentile(seconds, [25, 50, 75])
    usual = seconds[(seconds >= q1 - 1.5 * (q3 - q1)) & (seconds <= q3 + 1.5 * (q3 - q1))]
    mean, stddev = seconds.mean(), seconds.std(ddof=1)
    beyond_stddev, beyond_iqr = int((abs(seconds - mean) > stddev).sum()), len(seconds) - len(usual)
    figures = {"min": seconds.min(), "max": seconds.max(), "mean": mean, "stddev": stddev, "median": median}
    figures |= {"iqr": q3 - q1, "q1": q1, "q3": q3, "ld15iqr": usual.min(), "hd15iqr": usual.max()}
    figures |= {"ops": 1 / mean, "total": seconds.sum()}
    counts = {
        "rounds": len(seconds),
        "iterations": samples.calls,
        "outliers": f"{beyond_stddev};{beyond_iqr}",
    }
    counts |= {"stddev_outliers": beyond_stddev, "iqr_outliers": beyond_iqr}
    return {name: float(f"{number:.5g}") for name, number in figures.items()} | counts


def _ratio_fields(found: Measurement, provider: str) -> dict[str, float | None]:
    if provider in (SERIAL, KERNEL, COPY):  # they have rounds of their own, and so no interval
        ratio: Any = found.timings[provider].samples.median / found.timings[OURS].samples.median, None, None
    else:
        ratio = found.speedup(provider)
    return dict(zip(("time_over_ours", "time_over_ours_low", "time_over_ours_high"), ratio, strict=True))


def benchmark_name(case: Case, provider: str = OURS) -> str:
    """Return a case's name. pytest-benchmark compares the benchmarks that have the same name."""
    return f"{case.name} [{provider}]"


def rows(found: Measurement) -> list[dict[str, Any]]:
    """Return one flat record for each provider."""
    case = found.case._asdict()
    status = "missing" if found.excused else "wrong"
    records = [case | {"provider": OURS, "status": status, "reason": found.problem}] if found.problem else []
    for name, timing in found.timings.items():
        median = timing.samples.median
        figures: dict[str, Any] = {
            "median_seconds": median,
            "spread": timing.samples.spread,
            "pairs_per_second": found.case.items / median,
        }
        figures |= {"peak_bytes": timing.peak_bytes} | _ratio_fields(found, name)
        records.append(case | {"provider": name, "status": "ok" if timing.agrees else "differs"} | figures)
    return records + [
        case | {"provider": name, "status": "skipped", "reason": why} for name, why in found.skipped.items()
    ]


def layout(measurements: list[Measurement], environment: dict[str, Any]) -> dict[str, Any]:
    benchmarks, untimed = [], []
    for found in measurements:
        for row in rows(found):
            provider = row["provider"]
            if provider not in found.timings:
                untimed.append(row)
                continue
            name, parameters = (
                benchmark_name(found.case, provider),
                found.case._asdict() | {"provider": provider},
            )
            if provider == OURS and found.calibration:
                row |= {
                    "yardstick_seconds": found.calibration.best,
                    "relative_mean": found.calibration.relative_mean,
                    "passes_weights": found.passes_weights,
                    "fingerprint": list(map(fingerprint.as_json, found.fingerprint)) or None,
                    "disturbed": found.disturbed,
                }
            names = {"group": found.case.name, "name": name, "fullname": name, "param": provider}
            stats = _stats(found.timings[provider].samples)
            benchmarks.append(
                names | {"params": parameters, "options": {}, "extra_info": row, "stats": stats}
            )
    machine = {
        "machine": platform.machine(),
        "system": platform.system(),
        "python_version": platform.python_version(),
    }
    machine |= {"python_implementation": platform.python_implementation()}
    return environment | {
        "version": "5.0.0",  # of pytest-benchmark's layout
        "machine_info": machine | {"cpu": {"brand_raw": environment["hardware"]["cpu"]}},
        "commit_info": commit_info(),
        "yardstick_version": calibration.VERSION,
        "benchmarks": benchmarks,
        "untimed": untimed,
    }


class Recorded(NamedTuple):
    """One case of a baseline. Times are the best of its rounds."""

    case: Case
    seconds: float = math.nan
    serial_seconds: float = math.nan
    calibration: float = math.nan
    relative_mean: float | None = None  # its mean time over the calibration's
    fingerprint: Fingerprint = []  # noqa: RUF012
    passes_weights: bool = False
    absent: str = ""  # why it has no times


class Baseline(NamedTuple):
    cases: list[Recorded]
    gpu: str | None
    threads: int
    seed: int
    boxes: dict[str, str | None]  # the --boxes options that it was made with


def _whole(value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r} is not a whole number from {low} to {high}")
    return value


def _time(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return value


def _case(parameters: dict[str, Any]) -> Case:
    loss, call, batch, tsize = (parameters[name] for name in ("loss", "call", "batch", "tsize"))
    if not isinstance(loss, str) or not (
        loss in GEOMETRY[call].scenes if call in GEOMETRY else call in CALLS
    ):
        raise ValueError(f"there is no case {loss!r}, {call!r}")
    batch, tsize = _whole(batch, 1, largest_batch(call)), tsize and _whole(tsize, 8, 512)
    return Case(loss, call, batch, tsize, str(parameters["display_name"]))


def _recorded(case: Case, ours: dict[str, Any], serial: dict[str, Any]) -> Recorded:
    extra = ours["extra_info"]
    return Recorded(
        case,
        _time(ours["stats"]["min"]),
        _time(serial["stats"]["min"]),
        _time(extra["yardstick_seconds"]),
        _time(extra["relative_mean"]) if extra["relative_mean"] is not None else None,
        list(map(fingerprint.from_json, extra["fingerprint"] or ())),
        bool(extra["passes_weights"]),
    )


def _baseline(data: dict[str, Any]) -> Baseline:
    entries = {(_case(entry["params"]), entry["params"]["provider"]): entry for entry in data["benchmarks"]}
    timed = dict.fromkeys(case for case, _ in entries)
    cases = [_recorded(case, entries[case, OURS], entries[case, SERIAL]) for case in timed]
    for row in data["untimed"]:
        if row["status"] == "wrong":
            raise ValueError(f"{_case(row).name} was already wrong in it ({row['reason']})")
        if row["status"] == "missing":
            cases.append(Recorded(_case(row), absent=str(row["reason"]) or "missing"))
    boxes = {
        name: data["options"][name] and str(data["options"][name])
        for name in ("boxes", "format", "image-size")
    }
    boxes["rules"] = str(_whole(data["boxes"]["rules"], 1, RULES))
    return Baseline(
        cases,
        data["hardware"]["gpu"],
        _whole(data["threads"], 1, 2**16),
        _whole(data["seed"], 0, 2**63),
        boxes,
    )


def read_baseline(path: Path) -> Baseline:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB")
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("command") != "speed":
            raise ValueError("it was not written by `rotbench speed --json`")
        if (data["format_version"], data["yardstick_version"]) != (FORMAT_VERSION, calibration.VERSION):
            raise ValueError(
                f"it has format {data['format_version']} and calibration {data['yardstick_version']}, "
                "which this rotbench does not know"
            )
        migrate_baseline(data)
        baseline = _baseline(data)
        if not baseline.cases:
            raise ValueError("it holds no timed case")
    except KeyError as error:
        raise InputError(f"{path} is not a usable baseline: it lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a usable baseline: {error}") from error
    return baseline
