"""The settings of a run of `verify`, and its results."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rotbench.boxes.families import Boxes
from rotbench.losses.traits import Traits
from rotbench.losses.under_test import LossUnderTest

QUANTITIES = ("value", "gradient")
DEAD_ROWS = "dead rows"  # those of weight 0, which can be waived like a family


def gpu_targets(thorough: bool) -> tuple[str, ...]:
    return ("sm_80", "sm_90", "gfx942") if thorough else ("sm_90",)


@dataclass(frozen=True)
class Settings:
    pairs: int = 500  # in each family
    seed: int = 0
    device: str = "cpu"
    targets: Boxes | None = None  # the user's own
    waived: tuple[str, ...] = ()  # families that are left out
    like: LossUnderTest | None = None
    expected: Traits = field(default_factory=dict)
    detached: bool = False
    thorough: bool = False

    @property
    def gpu_targets(self) -> tuple[str, ...]:
        """What Triton kernels are compiled for on a machine with no GPU."""
        return gpu_targets(self.thorough)


@dataclass
class Failure:
    """One thing that is wrong, shown on the smallest pair that has it."""

    what: str
    expected: str = ""
    got: str = ""
    pred: list[float] | None = None
    target: list[float] | None = None
    anchor: list[float] | None = None
    families: dict[str, int] = field(default_factory=dict)  # failing pairs in each
    hint: str = ""
    errors: dict[str, float] = field(default_factory=dict)  # the largest in each; relative, for gradients
    greatest: float | None = None  # of those errors
    allowed: float | None = None  # at the pair that has it
    pairs: int = 0  # that were compared
    where: str = ""  # the operation and the line of the user's code
    cure: str = ""
    blame: str = ""  # of a fused loss: whether the function or its kernel is at fault


class Difference(NamedTuple):
    """The greatest relative difference from the truth, among the pairs that needed no nudge."""

    greatest: float
    allowed: float


@dataclass
class Check:
    loss: str
    name: str
    pairs: int = 0
    nudged: int = 0  # pairs that needed more than the plain tolerance
    worst: float | None = None  # the largest error, as a share of what its pair allows
    failures: list[Failure] = field(default_factory=list)
    skipped: str = ""  # why it cannot apply
    detail: str = ""
    differences: dict[str, Difference] = field(default_factory=dict)  # of "value" and "gradient"

    @property
    def status(self) -> Literal["pass", "fail", "skipped"]:
        return "fail" if self.failures else "skipped" if self.skipped else "pass"

    def absorb(self, other: "Check") -> None:
        self.pairs += other.pairs
        self.nudged += other.nudged
        self.worst = max((x for x in (self.worst, other.worst) if x is not None), default=None)
        self.failures += other.failures
        for name, difference in other.differences.items():
            self.differences[name] = max(difference, self.differences.get(name, difference))


@dataclass
class Behaviour:
    loss: str
    traits: Traits = field(default_factory=dict)  # as measured; None where that needs a gradient
    figures: dict[str, float] = field(default_factory=dict)
    witnesses: dict[str, Failure] = field(default_factory=dict)  # for each trait, the pair least like it
