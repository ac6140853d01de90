"""The cases that can be timed. The command line, the gate and the pytest benchmarks share them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from rotbench.errors import InputError
from rotbench.timing.scenes import GEOMETRY

if TYPE_CHECKING:
    from rotbench.losses.loss import Loss

MOST_ROWS = 2**24

# The scenarios that can be timed, by their keys in checks/scenarios.py, and their tables' titles.
CALLS = {
    "gradient": "Value and gradient of the mean",
    "forward": "The mean, with no gradient",
    "weighted": "Value and gradient, with weights, avg_factor and anchors",
    "sparse": "Value and gradient, with a weight of 0 on 99.9% of the rows",
    "float16": "Value and gradient, for a float16 prediction",
    "strided": "Value and gradient, for columns of wider tensors",
}
BASELINES = ("eager", "numpy", "compile", "peers", "floor")
USUAL_BASELINES = ("eager", "numpy")


class Case(NamedTuple):
    loss: str  # what --loss takes, or for geometry its scene
    call: str
    batch: int
    tsize: int | None = None
    display_name: str = ""

    @property
    def shown(self) -> str:
        """The loss as reports show it, without its tsize."""
        return self.display_name or self.loss

    @property
    def label(self) -> str:
        return self.shown + (f" tsize={self.tsize}" if self.tsize else "")

    @property
    def name(self) -> str:
        return f"{self.label} {self.call} {self.batch}"

    @property
    def items(self) -> int:
        return self.batch ** GEOMETRY[self.call].power if self.call in GEOMETRY else self.batch


def largest_batch(call: str) -> int:
    return GEOMETRY[call].largest_batch if call in GEOMETRY else MOST_ROWS


def check_batches(calls: Iterable[str], batches: Sequence[int]) -> None:
    for call in calls:
        if max(batches, default=0) > largest_batch(call):
            raise InputError(f"--call {call} takes a --batch of at most {largest_batch(call)}")


def _usual_batches(call: str, loss: "Loss | None") -> Sequence[int]:
    if call == "sparse":
        return (294_912,)  # RetinaNet's finest level, on two 1024-pixel images
    if loss and loss.has_reference and not loss.tsize:
        return (512, 16_384, 262_144)
    # A user's function may need as much memory as a pixel grid does.
    return (512, 2048, 16_384) if loss and loss.has_kernels and not loss.tsize else (512, 2048, 8192)


def make_cases(
    losses: Iterable[str] = (),
    calls: Sequence[str] = ("gradient",),
    batches: Sequence[int] = (),
    tsizes: Sequence[int] = (50,),
    missing: Iterable[str] = (),
) -> list[Case]:
    """List the cases to time.

    The losses in `missing` cannot be loaded, and get the cases of a user's loss.
    """
    from rotbench.losses.under_test import defaults, resolve_all

    losses, missing = list(losses), list(missing)
    named: dict[tuple[str, int | None], Loss | None] = {(spec, None): None for spec in missing}
    if losses or not missing:
        for loss in (loss for tsize in tsizes for loss in resolve_all(losses, tsize)):
            usual = {"tsize": defaults(loss.name)["tsize"]} if loss.tsize else {}
            named[replace(loss, parameters=loss.parameters | usual).spec, loss.tsize] = loss
    order = [spec for spec, _ in named]
    cases = []
    for call in calls:
        if work := GEOMETRY.get(call):
            cases += [Case(scene, call, size) for scene in work.scenes for size in batches or work.batches]
            continue
        for (spec, tsize), found in sorted(named.items(), key=lambda item: order.index(item[0][0])):
            name = found.display_name if found else ""
            cases += [Case(spec, call, size, tsize, name) for size in batches or _usual_batches(call, found)]
    return list(dict.fromkeys(cases))
