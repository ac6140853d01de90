"""Find the jumps of a loss as one box turns, moves or grows. A jump stays when the move gets smaller."""

import math

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, boxes, jittered
from rotbench.checks.evaluate import Batch
from rotbench.checks.findings import Kind
from rotbench.checks.probe import Probe, largest
from rotbench.checks.records import Behaviour
from rotbench.checks.rule import norm, scales
from rotloss.conventions import convert

# Where each way of writing a wide box changes. With no convention, its leftmost corner changes at 0.
BOUNDARIES = {"oc": 0.0, "le90": math.pi / 2, "le135": -math.pi / 4, "first corner": 0.0}
_MOTIONS = ("moves", "grows", "stretches")  # jumps along these have no known place
_PATHS, _STOPS = 24, 48


class _Paths:
    """Pairs in which one box, either the prediction or the target, crosses a boundary or makes a motion."""

    def __init__(self, probe: Probe) -> None:
        rng = probe.rng("continuity")
        self.probe = probe
        self.kind = np.repeat([*BOUNDARIES, *_MOTIONS], 2 * _PATHS)
        self.pred_turns = np.arange(len(self.kind)) // _PATHS % 2 == 0
        self.turning = boxes(rng, len(self.kind), (1.3, 6)) * [0.1, 0.1, 1, 1, 0]
        self.turning[:, 2:4] = np.sort(self.turning[:, 2:4])[:, ::-1]
        self.boundary = np.repeat([*BOUNDARIES.values(), *[0.0] * len(_MOTIONS)], 2 * _PATHS)
        self.turning[:, 4] = np.where(
            np.isin(self.kind, _MOTIONS), rng.uniform(-1, 1, len(self.kind)), self.boundary
        )
        self.heading = np.exp(1j * rng.uniform(0, math.pi, len(self.kind))) * self.turning[:, 2]
        self.still = jittered(rng, self.turning, 0.2)

    def _written(self, box: Boxes) -> tuple[Boxes, NDArray]:
        """Return the boxes in each path's convention, and whether that swapped their sides."""
        written = box.copy()
        for convention in ("oc", "le90", "le135"):
            rows = np.resize(self.kind == convention, len(box))
            written[rows] = convert(box[rows], "radians", convention)
        return written, written[:, 2] != box[:, 2]

    def pairs(self, angles: NDArray) -> tuple[Boxes, Boxes, NDArray]:
        """Return the predictions and targets at (..., paths) positions, and which predictions are swapped."""
        turning, still = (np.resize(box, (angles.size, 5)) for box in (self.turning, self.still))
        moves, grows, stretches = (np.where(self.kind == motion, angles, 0) for motion in _MOTIONS)
        shift = (moves * self.heading).ravel()
        turning[:, :2] += np.column_stack([shift.real, shift.imag])
        turning[:, 2:4] *= np.exp(np.column_stack([grows.ravel(), (grows + stretches).ravel()]))
        turning[:, 4] = np.where(np.isin(self.kind, _MOTIONS), self.turning[:, 4], angles).ravel()
        pred_turns = np.resize(self.pred_turns, angles.size)[:, None]
        both = np.vstack([np.where(pred_turns, turning, still), np.where(pred_turns, still, turning)])
        written, swapped = self._written(both)
        return written[: angles.size], written[angles.size :], swapped[: angles.size]

    def values(self, angles: NDArray) -> NDArray:
        return self.probe.values(*self.pairs(angles)[:2]).reshape(angles.shape)

    def slopes(self, angles: NDArray) -> NDArray:
        """Return the gradients without units, with the long side first in every convention."""
        pred, target, swapped = self.pairs(angles)
        slopes = self.probe.gradients(pred, target) * scales(Batch.of(pred, target))
        return np.where(swapped[:, None], slopes[:, [0, 1, 3, 2, 4]], slopes)


def _suspects(paths: _Paths, width: float) -> NDArray:
    """Return the places that may jump: each boundary, and the three least regular steps of a half turn."""
    stops = paths.boundary + (np.arange(_STOPS + 1)[:, None] - _STOPS / 2 + 0.37) * (math.pi / _STOPS)
    values = paths.values(stops)
    steps = np.diff(values, axis=0)
    beside = np.pad(steps, ((1, 1), (0, 0)), mode="edge")
    chosen = np.argsort(-np.nan_to_num(abs(2 * steps - beside[:-2] - beside[2:])), axis=0)[:3]
    low, high, at_low, at_high = (
        np.take_along_axis(x, chosen + i, 0) for x in (stops, values) for i in (0, 1)
    )
    for _ in range(math.ceil(math.log2(math.pi / _STOPS / width))):
        middle = (low + high) / 2
        at_middle = paths.values(middle)
        left = abs(at_middle - at_low) > abs(at_high - at_middle)
        low, at_low = np.where(left, low, middle), np.where(left, at_low, at_middle)
        high, at_high = np.where(left, middle, high), np.where(left, at_middle, at_high)
    return np.vstack([paths.boundary, (low + high) / 2])


def measure_continuity(probe: Probe, found: Behaviour) -> None:
    paths = _Paths(probe)
    fine, coarse = probe.by_dtype((1e-5, 1e-3), (1e-9, 1e-6))
    angles = _suspects(paths, fine)
    before, after, far_before, far_after = (
        paths.values(angles + step) for step in (-fine, fine, -coarse, coarse)
    )
    step, size = abs(after - before), np.maximum(abs(before), abs(after))
    noise = probe.by_dtype(1e-3, 1e-6) * np.maximum(probe.typical.value, size)
    jumps = np.where((step > abs(far_after - far_before) / 2) & (step > noise), step, 0)
    poles = np.where(
        size > np.maximum(30 * np.maximum(abs(far_before), abs(far_after)), probe.typical.value), size, 0
    )

    def witness(trait: str, sizes: NDArray, expected: str, got: str) -> None:
        """Record a pair that lacks the trait, if there is one. `sizes` is 0 wherever the trait holds."""
        worst = largest(sizes.ravel())
        found.traits[trait] = not sizes.flat[worst]
        if not found.traits[trait]:
            failure = Batch.of(*paths.pairs(angles - fine)[:2]).failure(
                worst, Kind.TRAIT_MISSING, expected, got.format(sizes.flat[worst]), subject=trait
            )
            path = worst % len(paths.kind)
            place = f" at the {paths.kind[path]} boundary" if worst == path else ""
            mover = "prediction" if paths.pred_turns[path] else "target"
            motion = (
                f"{paths.kind[path]} a little further"
                if paths.kind[path] in _MOTIONS
                else f"turns by {2 * fine:g} rad{place}"
            )
            then = Batch.of(*paths.pairs(angles + fine)[:2]).failure(worst, Kind.TRAIT_MISSING)
            failure.hint = f"The {mover} {motion}, to\n{then.pred if paths.pred_turns[path] else then.target}"
            if trait == "continuous":
                failure.got += f", from {before.flat[worst]:.6g} to {after.flat[worst]:.6g}"
            found.witnesses[trait] = failure

    found.figures |= {
        "jump": float(jumps.max()),
        "near_pole": float(poles[0].max() or poles.max()),
        "pole_distance": fine,
    }
    witness("continuous", jumps, "no jump", "a jump of {:.4g}")
    witness("bounded", poles, "no pole", "a value of {:.4g}")
    found.traits["smooth"] = None
    if probe.has_gradient:
        left, right = paths.slopes(paths.boundary - fine), paths.slopes(paths.boundary + fine)
        both = np.maximum(norm(abs(left) + abs(right), np.ones(5)), 1e-3 * probe.typical.gradient)
        change = norm(right - left, np.ones(5)) / both
        # A kink that happens to lie on the boundary moves one pair; the boundary itself moves most.
        typical = np.repeat(np.median(np.nan_to_num(change).reshape(-1, _PATHS), axis=1), _PATHS)
        witness(
            "smooth", np.where(typical > 0.02, change, 0), "no jump in the gradient", "a change of {:.0%}"
        )
        found.figures["boundary_gradient"] = float(np.fmax.reduce(norm(left, np.ones(5))))
