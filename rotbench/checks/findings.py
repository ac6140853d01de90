"""The faults that a check can find. Code tests a finding's `kind` and fields, and never its wording."""

from dataclasses import asdict, dataclass, field
from enum import Enum, IntEnum, unique
from typing import Any

from rotbench.losses.traits import TRAITS


class Quantity(IntEnum):
    """The number is the column in arrays that hold something for the value and for the gradient."""

    VALUE = 0
    GRADIENT = 1

    def __str__(self) -> str:
        return self.name.lower()


@unique
class Kind(Enum):
    """A kind of fault. Its value is the heading that reports show, with the finding's fields filled in."""

    RAISED = "it raised an exception"
    NEEDS_GPU = "it launched a Triton kernel, which needs a GPU"
    WRONG_SHAPE = "its result has the wrong shape"
    NO_GRADIENT = "no gradient reaches the prediction, so it cannot train a model"
    OUT_OF_BOUNDS = "its kernel makes an out-of-bounds {subject}"
    DIED = "its process died"
    DOES_NOT_COMPILE = "it does not compile for {subject}"
    NOT_FINITE = "its {dtype} {quantity} is not finite"
    WRONG = "wrong {quantity}"
    WRONG_RESULT = "wrong result{subject}"
    UNLIKE_DIFFERENCES = "its gradient differs from finite differences of its value"
    NOT_AT_REST = "its gradient is not 0 {subject}"
    UPHILL = "gradient descent steps do not raise IoU"
    HIDES_NAN = "the kernel returns a number where the function returns NaN"
    SWALLOWS_NAN = "its {quantity} is not NaN for a box that contains NaN or infinity"
    REFERENCE_RAISED = "its reference failed"
    REFERENCE_NOT_FINITE = "its reference is not finite on most ordinary pairs, so they cannot be compared"
    UNREPEATABLE = "its {quantity} changes from call to call"
    OVERWRITES = "it overwrites its {subject}"
    CHANGES = "a pair's {quantity} changes"
    WRONG_MEAN = "its result is wrong"
    DEAD_ROWS_MOVE = "a row whose weight or upstream gradient is 0 gets a gradient"
    GLOBAL_STATE = "it changes {subject}"
    TRAIT_MISSING = "{subject}: expected that {meaning}"
    TRAIT_PRESENT = "not-{subject} is expected, but {meaning}"
    TRAIT_UNKNOWN = "{subject} is expected, but cannot be measured without a gradient"


@dataclass
class Finding:
    """One thing that is wrong, shown on the smallest pair that has it."""

    kind: Kind
    expected: str = ""
    got: str = ""
    pred: list[float] | None = None
    target: list[float] | None = None
    anchor: list[float] | None = None
    families: dict[str, int] = field(default_factory=dict)  # the number of failing pairs in each
    hint: str = ""
    errors: dict[str, float] = field(default_factory=dict)  # the largest per family; relative for gradients
    greatest: float | None = None  # of those errors
    allowed: float | None = None  # at the pair that has the greatest error
    pairs: int = 0  # the number that were compared
    where: str = ""  # the operation and the line of the user's code
    cure: str = ""
    blame: str = ""  # whether a fused loss's function or its kernel is at fault
    quantity: Quantity | None = None
    dtype: str = ""
    subject: str = ""  # the trait, input or GPU target that the finding is about
    function: str = ""  # which one is wrong, if the check covers several
    components: dict[str, float | None] = field(default_factory=dict)  # the wrong ones, with their factors
    scenario: str = ""  # the name of the scenario in which it happens
    waiver: str = ""  # what --waive takes to leave that scenario out

    @property
    def what(self) -> str:
        """The heading that reports show."""
        heading = self.kind.value.format(
            quantity=str(self.quantity),
            dtype=self.dtype,
            subject=self.subject,
            meaning=TRAITS.get(self.subject),
        )
        if self.scenario:
            heading += f" in {self.scenario}"
        return f"{self.function}: {heading}" if self.function else heading

    @property
    def is_exception(self) -> bool:
        return self.kind in (Kind.RAISED, Kind.NEEDS_GPU, Kind.OUT_OF_BOUNDS)

    @property
    def cause(self) -> tuple[str, ...]:
        """What the findings of one exception have in common."""
        return (self.where,) if self.kind is Kind.OUT_OF_BOUNDS else (self.got,)

    def as_json(self) -> dict[str, Any]:
        quantity = None if self.quantity is None else str(self.quantity)
        return {"what": self.what} | asdict(self) | {"kind": self.kind.name.lower(), "quantity": quantity}
