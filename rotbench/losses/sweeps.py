"""Expand a parameter sweep, such as `eel:k=10|100,lam=1/500|1/1000` or `kld@1|5`, into single losses."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeVar

from rotbench.errors import InputError
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.loading import split_address, split_display_name
from rotbench.losses.parameters import read_number, split_outside_brackets

MOST_COMBINATIONS = 256
_WEIGHTS = re.compile(r"""(?P<loss>.+)@\s*(['"]?)(?P<weights>[-+\w.|/\s]*)\2""")

Other = TypeVar("Other")


class Setting(NamedTuple):
    """A parameter or the weight, with each of its values as the user typed it."""

    name: str
    values: tuple[str, ...]
    is_weight: bool = False


@dataclass(frozen=True)
class Sweep:
    """A loss with more than one value for some of its settings."""

    name: str  # from `NAME=`; empty if none was given
    function: str  # such as `eel` or `mine.py:fn`
    settings: tuple[Setting, ...]

    @property
    def axes(self) -> list[Setting]:
        """The settings that vary, in the order in which they were typed."""
        return [setting for setting in self.settings if len(setting.values) > 1]

    @property
    def base(self) -> str:
        """The user's name for the loss, or else the loss with only the settings that do not vary."""
        fixed = [(setting, setting.values[0]) for setting in self.settings if len(setting.values) == 1]
        return self.name or self._spec(fixed)

    def members(self) -> dict[tuple[str, ...], str]:
        """Map each combination of the axes' values to the text that `--loss` takes for it."""
        members = {}
        for values in product(*(setting.values for setting in self.settings)):
            chosen = list(zip(self.settings, values, strict=True))
            varied = [(setting, value) for setting, value in chosen if len(setting.values) > 1]
            members[tuple(value for _, value in varied)] = self._prefix(varied) + self._spec(chosen)
        return members

    def _spec(self, chosen: list[tuple[Setting, str]]) -> str:
        parameters = ",".join(f"{setting.name}={value}" for setting, value in chosen if not setting.is_weight)
        weight = "".join(f"@{value}" for setting, value in chosen if setting.is_weight)
        return ":".join(filter(None, [self.function, parameters])) + weight

    def _prefix(self, varied: list[tuple[Setting, str]]) -> str:
        """Give each member of a named sweep its own name, as in `Ours (alpha 2)=`."""
        if not self.name:
            return ""
        values = ", ".join(f"{setting.name} {value}" for setting, value in varied if not setting.is_weight)
        values = re.sub("[:=]", " ", values)  # these would end the name
        return f"{self.name} ({values})=" if values else f"{self.name}="


def _alternatives(text: str, name: str, values: str) -> tuple[str, ...]:
    alternatives = [value.strip() for value in split_outside_brackets(values, "|")]
    if len(alternatives) > 1 and not all(alternatives):
        raise InputError(f"{text}: one value of {name} is empty; write a value on each side of every |")
    return tuple(dict.fromkeys(alternatives))


def _weights(text: str, values: str) -> Setting:
    setting = Setting("weight", _alternatives(text, "the weight", values), is_weight=True)
    for value in setting.values:
        try:
            read_number(value)
        except ValueError:
            raise InputError(f"{text}: the weight {value!r} is not a number such as 5, 0.2 or 1/5") from None
    return setting


def parse_sweep(text: str) -> Sweep | None:
    """Parse one value of `--loss`, without loading the loss.

    Args:
        text: A loss in which `|` separates the values of a parameter or of the weight. A `|` inside
            quotes or brackets, in a path or in the loss's name is ordinary text.

    Returns:
        The sweep, or None if the text names a single loss.

    Raises:
        InputError: A value is missing, or there are more than `MOST_COMBINATIONS` combinations.

    Examples:
        >>> list(parse_sweep("kld:tau=1|2@1|5").members().values())
        ['kld:tau=1@1', 'kld:tau=1@5', 'kld:tau=2@1', 'kld:tau=2@5']
    """
    if "|" not in text:
        return None
    name, loss = split_display_name(text)
    weighted = _WEIGHTS.fullmatch(loss)
    loss = weighted["loss"].strip() if weighted else loss
    function, _, parameters = loss.partition(":")
    if function.lower() not in RECORDS and (address := split_address(loss)):
        function, parameters = f"{address.place}:{address.name}", address.settings
    pairs = [part.partition("=") for part in split_outside_brackets(parameters, ",") if part.strip()]
    typed = [value for _, _, value in pairs] + ([weighted["weights"]] if weighted else [])
    if all(len(split_outside_brackets(values, "|")) == 1 for values in typed):
        return None
    for key, equals, _ in pairs:
        if not equals:
            raise InputError(f"{text}: write {key.strip()!r} as NAME=VALUE, or as NAME=VALUE|VALUE")
    settings = [Setting(key.strip(), _alternatives(text, key.strip(), values)) for key, _, values in pairs]
    if weighted:
        settings.append(_weights(text, weighted["weights"]))
    count = math.prod(len(setting.values) for setting in settings)
    if count > MOST_COMBINATIONS:
        raise InputError(
            f"the sweep of {function} has {count:,} combinations, and the limit is {MOST_COMBINATIONS}; "
            "give fewer values"
        )
    return Sweep(name, function, tuple(settings))


def expand_sweeps(losses: Iterable[str | Other]) -> list[str | Other]:
    """Replace each sweep by its members. Single losses and functions are returned unchanged."""
    expanded: list[str | Other] = []
    for loss in losses:
        sweep = parse_sweep(loss) if isinstance(loss, str) else None
        expanded += sweep.members().values() if sweep else [loss]
    return expanded
