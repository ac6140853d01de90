"""The settings of a run of `verify`, and its results."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from rotbench.boxes.families import Boxes
from rotbench.checks.findings import Finding, Quantity
from rotbench.losses.loss import Loss
from rotbench.losses.traits import Traits
from rotloss.arguments import Backend


def gpu_targets(thorough: bool) -> tuple[str, ...]:
    return ("sm_80", "sm_90", "gfx942") if thorough else ("sm_90",)


@dataclass(frozen=True)
class Settings:
    pairs: int = 500  # in each family
    seed: int = 0
    device: str = "cpu"
    targets: Boxes | None = None  # the user's own
    waived: tuple[str, ...] = ()  # families and scenarios that are left out
    like: Loss | None = None
    expected: Traits = field(default_factory=dict)
    detached: bool = False
    thorough: bool = False

    @property
    def gpu_targets(self) -> tuple[str, ...]:
        """What Triton kernels are compiled for on a machine with no GPU."""
        return gpu_targets(self.thorough)


class Topic(Enum):
    """The subject of a check. Its value is the name that reports and their JSON use."""

    REFERENCE = "reference"
    KERNEL = "kernel"
    COMPILE = "compile"
    RUNS = "runs"
    FINITE = "finite"
    GRADIENT = "gradient"
    COARSE_GRADIENT = "gradient, coarsely"
    DOWNHILL = "downhill"
    PRECISION = "float32 against float64"
    CALLS = "pair by pair"
    WEIGHTS = "weights"
    LIKE = "like"
    TRAITS = "traits"


class Difference(NamedTuple):
    """The greatest relative difference from the truth, among the pairs that needed no nudge."""

    greatest: float
    allowed: float


@dataclass
class Check:
    loss: str
    topic: Topic
    backend: Backend | None = None  # of a kernel
    dtype: str = ""  # of a kernel
    like: str = ""  # the label of the reference that the user named
    pairs: int = 0
    nudged: int = 0  # pairs that needed more than the plain tolerance
    worst: float | None = None  # the largest error, as a share of what its pair allows
    failures: list[Finding] = field(default_factory=list)
    skipped: str = ""  # why it cannot apply
    detail: str = ""
    differences: dict[Quantity, Difference] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if self.topic is Topic.KERNEL:
            return f"{self.backend} {self.dtype}"
        return f"like {self.like}" if self.topic is Topic.LIKE else self.topic.value

    @property
    def status(self) -> Literal["pass", "fail", "skipped"]:
        return "fail" if self.failures else "skipped" if self.skipped else "pass"

    def count(self, pairs: int, nudged: int, worst: float, differences: dict[Quantity, Difference]) -> None:
        """Add the figures of one more comparison."""
        self.pairs += pairs
        self.nudged += nudged
        self.worst = worst if self.worst is None else max(self.worst, worst)
        for quantity, difference in differences.items():
            self.differences[quantity] = max(difference, self.differences.get(quantity, difference))


@dataclass
class Behaviour:
    loss: str
    has_gradient: bool = True
    traits: Traits = field(default_factory=dict)  # as measured; None where that needs a gradient
    figures: dict[str, float] = field(default_factory=dict)
    witnesses: dict[str, Finding] = field(default_factory=dict)  # for each trait, the pair least like it
