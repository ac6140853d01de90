"""The gate's verdict on one case, whether it is compared with a revision or with a baseline."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rotbench.timing.cases import Case
from rotbench.timing.fingerprint import Change
from rotbench.timing.ratios import CONFIDENCE, Ratio, paired_ratio
from rotbench.timing.scenes import GEOMETRY

Status = Literal[
    "ok", "faster", "unclear", "changed", "new", "slower", "spills", "wrong", "missing", "unfinished"
]
PAIRS_TO_PASS, PAIRS_TO_FAIL, MOST_PAIRS = 3, 5, 20  # pairs of processes
TARGET = "sm_90"  # the GPU that Triton kernels are compiled for
_PASSING = ("ok", "faster", "unclear", "changed", "new")


@dataclass
class Verdict:
    case: Case
    status: Status = "unfinished"
    reason: str = "the gate ended before it had judged this case"
    summary: str = ""  # the reason without its row and pair, if it has them
    accepted: str = ""  # a change of values that the user allowed

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def failed(self) -> bool:
        return self.status not in _PASSING

    def note_change(self, change: Change | None, accept_values: bool) -> bool:
        """Record what the checks have found, and return whether that makes the case wrong."""
        if change is None:
            return False
        if change.only_values and accept_values:
            self.accepted = change.reason + change.detail
            return False
        self.status, self.summary, self.reason = "wrong", change.reason, change.reason + change.detail
        if change.only_values:
            self.reason += "\n  If you meant that, pass --accept-values."
        return True


@dataclass
class PairedVerdict(Verdict):
    """The times are those of one call, and there is one for each pair of processes."""

    base_seconds: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    ratio: Ratio | None = None

    def decide(self, threshold: float) -> None:
        """Set the status, unless another pair of processes is needed."""
        pairs, limit = len(self.seconds), 1 + threshold
        if pairs < PAIRS_TO_PASS:
            return
        self.ratio = ratio = paired_ratio(self.seconds, self.base_seconds)
        if ratio.high <= limit:
            self.status = "faster" if ratio.high < 1 / limit else "ok"
        elif ratio.low > limit and pairs >= PAIRS_TO_FAIL:
            self.status = "slower"
        elif pairs >= MOST_PAIRS:
            self.status = "unclear"
        else:
            return
        self.reason = (
            f"it takes {ratio.estimate:.2f} times as long as in the base "
            f"({CONFIDENCE:.0%} confidence interval {ratio.low:.2f} to {ratio.high:.2f}, "
            f"from {pairs} pairs of processes), and {limit:g} is allowed"
        )


class Counts(NamedTuple):
    """Counts from the compiled code of all the Triton kernels that a case launches."""

    instructions: int  # in all
    registers: int  # per thread, in the kernel that needs most
    spilled_bytes: int  # in all


@dataclass
class CodeVerdict(Verdict):
    base_counts: Counts | None = None
    counts: Counts | None = None

    @property
    def subject(self) -> str:
        return self.case.call if self.case.call in GEOMETRY else f"{self.case.label} {self.case.call}"

    @property
    def name(self) -> str:
        return f"{self.subject} on {TARGET}"

    def decide(self, before: Counts | None, after: Counts | None) -> None:
        self.base_counts, self.counts = before, after
        if before is None:
            self.status, self.reason = "new", "the base launches no Triton kernel"
        elif after is None:
            self.status, self.reason = "changed", "it no longer launches a Triton kernel"
        elif after.spilled_bytes > before.spilled_bytes:
            self.status = "spills"
            self.reason = (
                f"its kernels spill {after.spilled_bytes:,} bytes of registers to memory, "
                f"and those of the base spill {before.spilled_bytes:,}"
            )
        elif after != before:
            self.status = "changed"
            self.reason = (
                f"it has {after.instructions:,} instructions and {after.registers} registers, "
                f"and the base has {before.instructions:,} and {before.registers}"
            )
        else:
            self.status, self.reason = "ok", "the counts are the same"
