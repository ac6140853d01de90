"""What can be timed. The command line, the gate and the pytest benchmarks share this list."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rotbench.losses.catalogue import RECORDS
from rotbench.timing.scenes import GEOMETRY

MOST_ROWS = 2**24

# Ways to call a loss.
CALLS = {
    "gradient": "value and gradient of the mean",
    "forward": "the value alone",
    "weighted": "value and gradient, with a weight and an anchor for each row",
    "sparse": "value and gradient, with (N, 5) weights of which 0.1% are live",
    "float16": "value and gradient, for a float16 prediction",
    "strided": "value and gradient, for columns of wider tensors",
}
BASELINES = ("eager", "numpy", "compile", "peers", "floor")
USUAL_BASELINES = ("eager", "numpy", "floor")


class Case(NamedTuple):
    loss: str  # what --loss takes, or for geometry its scene
    call: str
    batch: int
    tsize: int | None = None

    @property
    def name(self) -> str:
        size = f" tsize={self.tsize}" if self.tsize else ""
        return f"{self.loss}{size} {self.call} {self.batch}"

    @property
    def items(self) -> int:
        return self.batch ** GEOMETRY[self.call].power if self.call in GEOMETRY else self.batch


def largest_batch(call: str) -> int:
    return GEOMETRY[call].largest_batch if call in GEOMETRY else MOST_ROWS


def _usual_batches(call: str, loss: str, tsize: int | None) -> Sequence[int]:
    if call in GEOMETRY:
        return GEOMETRY[call].batches
    if call == "sparse":
        return (294_912,)  # RetinaNet's finest level, on two 1024-pixel images
    # A user's function may need as much as a pixel grid does.
    return (512, 2048, 8192) if tsize or loss.partition(":")[0] not in RECORDS else (512, 16_384, 262_144)


def make_cases(
    losses: Iterable[str] = (),
    calls: Sequence[str] = ("gradient",),
    batches: Sequence[int] = (),
    tsizes: Sequence[int] = (50,),
) -> list[Case]:
    from rotbench.losses.under_test import built_in, resolve_all

    named: dict[tuple[str, int | None], None] = {}
    for tsize in tsizes:
        for subject in resolve_all(losses, tsize):
            label = subject.label
            if subject.record and subject.tsize:
                rest = {key: value for key, value in subject.parameters.items() if key != "tsize"}
                label = built_in(subject.record.name, **rest).label
            named[label, subject.tsize] = None
    order = [label for label, _ in named]
    return [
        Case(loss, call, batch, tsize)
        for call in dict.fromkeys(calls)
        for loss, tsize in (
            [(scene, None) for scene in GEOMETRY[call].scenes]
            if call in GEOMETRY
            else sorted(named, key=lambda pair: order.index(pair[0]))
        )
        for batch in dict.fromkeys(batches or _usual_batches(call, loss, tsize))
    ]
