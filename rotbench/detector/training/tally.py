"""The progress of a run: its steps and its times."""

from dataclasses import dataclass, fields
from typing import Any

MAX_SKIPPED_IN_A_ROW = 20


@dataclass
class Tally:
    step: int = 0
    skipped: int = 0  # steps whose gradient was not finite
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # the main process's

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Tally":
        return cls(*(record[field.name] for field in fields(cls)))

    @property
    def stuck(self) -> bool:
        return self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW

    @property
    def diverged(self) -> bool:
        return self.stuck or 0 < self.step == self.skipped
