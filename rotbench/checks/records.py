"""The settings of a run of `verify`, and its results."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rotbench.boxes.families import Boxes
from rotbench.losses.traits import Traits

QUANTITIES = ("value", "gradient")


@dataclass(frozen=True)
class Settings:
    pairs: int = 500  # in each family
    seed: int = 0
    device: str = "cpu"
    targets: Boxes | None = None  # the user's own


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


@dataclass
class Report:
    """All that `verify` found. It is true if nothing failed, so that a test can assert it."""

    checks: list[Check]
    behaviour: list[Behaviour]
    environment: dict[str, Any]
    options: dict[str, Any]  # the command-line options that repeat the run

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.failures]

    @property
    def passed(self) -> bool:
        return not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        from rotbench.checks.report import summary

        return summary(self)
