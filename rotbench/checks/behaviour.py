"""Measure the traits of a loss on generated boxes, and compare them with the expected ones."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, apart, boxes, jittered, log_uniform, rewritten
from rotbench.checks.agreement import downhill_gains, measure_agreement
from rotbench.checks.continuity import measure_continuity
from rotbench.checks.evaluate import Batch
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.probe import Probe, largest
from rotbench.checks.records import Behaviour, Check, Topic
from rotbench.checks.rule import norm, scales, written
from rotbench.losses.traits import TRAITS, Traits

_COUNT = 200


def _note(
    found: Behaviour, trait: str, holds: object, batch: Batch, row: int, expected: str, got: str
) -> None:
    found.traits[trait] = bool(holds)
    found.witnesses[trait] = batch.failure(row, Kind.TRAIT_MISSING, expected, got, subject=trait)


def _measure_gradient(probe: Probe, found: Behaviour) -> None:
    rng = probe.rng("gradient")
    found.figures["downhill"] = float((downhill_gains(probe)[1] > 0).mean())

    target = boxes(rng, _COUNT, (1, 1.5))
    batch = Batch.of(*apart(rng, jittered(rng, target, 0.1), target, (1.8, 2.2)))
    offset = (batch.pred - target)[:, :2]
    slopes = (probe.gradients(*batch[:2]) * scales(batch))[:, :2]
    pull = np.nan_to_num((slopes * offset).sum(1) / np.hypot(*offset.T))
    weakest = int(pull.argmin())
    _note(
        found,
        "pulls",
        (pull > 1e-9 * probe.typical.gradient).mean() > 0.75,
        batch,
        weakest,
        "a pull",
        f"a pull of {pull[weakest]:.3g}",
    )
    found.figures["pull"] = float(np.median(pull))

    target = boxes(rng, _COUNT, (1, 1))
    pred = jittered(rng, target, 0.05)
    pred[:, 3], pred[:, 4] = pred[:, 2], target[:, 4] + rng.uniform(0.15, 0.6, _COUNT)
    turn = np.nan_to_num(abs(probe.gradients(pred, target)[:, 4]))
    least, batch = int(turn.argmin()), Batch.of(pred, target)
    _note(
        found,
        "squares",
        np.median(turn) > probe.by_dtype(1e-4, 1e-8) * probe.typical.gradient,
        batch,
        least,
        "a slope",
        f"{turn[least]:.3g}",
    )

    target = boxes(probe.rng("stationary"), _COUNT)
    batch, gradient = Batch.of(target, target), probe.gradients(target, target)
    sizes = np.nan_to_num(norm(gradient, scales(batch)), nan=np.inf)
    worst, noise = int(sizes.argmax()), probe.by_dtype(1e-5, 1e-9) * probe.typical.gradient
    _note(found, "stationary", sizes[worst] <= noise, batch, worst, "0", written(gradient[[worst]]))

    target = boxes(rng, _COUNT)
    batch = Batch.of(
        jittered(rng, target, log_uniform(rng, probe.by_dtype(1e-4, 1e-7), 1e-2, _COUNT)), target
    )
    batch.pred[::10] = target[::10]
    found.figures["near_match_gradient"] = float(
        np.fmax.reduce(norm(probe.gradients(*batch[:2]), scales(batch)))
    )


def _measure_minimum(probe: Probe, found: Behaviour) -> None:
    rng = probe.rng("minimum")
    target = boxes(rng, _COUNT)
    match = probe.values(target, target)
    worst, noise = largest(abs(match)), probe.by_dtype(1e-3, 1e-6) * probe.typical.value
    _note(
        found, "zero", abs(match[worst]) < noise, Batch.of(target, target), worst, "0", f"{match[worst]:.4g}"
    )
    found.figures["match"] = float(np.median(match))

    rivals = [jittered(rng, target, amount) for amount in (1e-4, 1e-3, 1e-2, 0.1, 1)]
    rivals += [target * [1, 1, size, size, 1] for size in (0.1, 0.99, 0.999, 1.001, 1.01, 10)]
    batch = Batch.of(np.vstack(rivals), np.tile(target, (len(rivals), 1)))
    match = np.tile(match, len(rivals))
    values = probe.values(*batch[:2])
    best = largest(match - values)
    undercut = match[best] - values[best] > noise * max(1, abs(match[best]) / probe.typical.value)
    _note(found, "minimum", not undercut, batch, best, f"at least {match[best]:.6g}", f"{values[best]:.6g}")


def _rotated(box: Boxes, angle: NDArray) -> Boxes:
    centre = (box[:, 0] + 1j * box[:, 1]) * np.exp(1j * angle)
    return np.column_stack([centre.real, centre.imag, box[:, 2:4], box[:, 4] + angle])


def _measure_invariance(probe: Probe, found: Behaviour) -> None:
    rng = probe.rng("invariance")
    target = boxes(rng, _COUNT) * [0.1, 0.1, 1, 1, 1]
    pred = jittered(rng, target)
    pred[::4] = apart(rng, pred[::4], target[::4], (1, 20)).pred
    shift = rng.uniform(-200, 200, (_COUNT, 5)) * [1, 1, 0, 0, 0]
    zoom = log_uniform(rng, 0.1, 10, _COUNT)[:, None] ** [1, 1, 1, 1, 0]
    angle, turns = rng.uniform(-math.pi, math.pi, _COUNT), rng.integers(-2, 3, (2, _COUNT))
    changes = {
        "translation": (pred + shift, target + shift),
        "scale": (pred * zoom, target * zoom),
        "rotation": (_rotated(pred, angle), _rotated(target, angle)),
        "rewriting": (rewritten(pred, turns[0]), rewritten(target, turns[1])),
    }
    before = probe.values(pred, target)
    for trait, changed in changes.items():
        after = probe.values(*changed)
        moved = abs(after - before) / np.maximum(probe.typical.value, abs(before))
        worst = largest(moved)
        # A user's loss may hold a small epsilon, which should not count against it.
        noise = 1e-6 if probe.loss.has_reference else 1e-3
        _note(
            found,
            trait,
            moved[worst] < noise,
            Batch.of(*changed),
            worst,
            f"{before[worst]:.6g}",
            f"{after[worst]:.6g}",
        )
        found.witnesses[trait].hint = f"Before: pred {pred[worst].tolist()}, target {target[worst].tolist()}."


def measure(probe: Probe) -> Behaviour:
    found = Behaviour(probe.loss.label, probe.has_gradient, dict.fromkeys(TRAITS))
    with np.errstate(invalid="ignore", over="ignore"):
        measure_continuity(probe, found)
        found.figures |= measure_agreement(probe)
        if probe.has_gradient:
            _measure_gradient(probe, found)
        _measure_minimum(probe, found)
        _measure_invariance(probe, found)
    return found


def check_traits(found: Behaviour, expected: Traits) -> Check:
    """Compare the measured traits with the expected ones. A mismatch in either direction fails."""
    check = Check(found.loss, Topic.TRAITS)
    for trait, wanted in expected.items():
        if wanted is None or found.traits[trait] == wanted:
            continue
        if found.traits[trait] is None:
            check.failures.append(Finding(Kind.TRAIT_UNKNOWN, subject=trait))
        elif wanted:
            check.failures.append(replace(found.witnesses[trait]))
        else:
            check.failures.append(Finding(Kind.TRAIT_PRESENT, subject=trait))
    return check
