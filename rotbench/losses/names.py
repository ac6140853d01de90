"""The names of losses in legends and in tables for papers."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from rotbench.losses.catalogue import RECORDS, Record
from rotbench.losses.loading import split_address
from rotbench.losses.parameters import split_outside_brackets
from rotbench.losses.weighted import split_weight
from rotbench.output.tables import Name

_FRACTION = re.compile(r"[-+\d.e\s]+/[-+\d.e\s]+")
_MOST_PATH_PARTS = 8


def record_of(label: str) -> Record | None:
    """Return the record of a built-in loss with any parameters, unless the user has named it."""
    return RECORDS.get(split_weight(label)[0].partition(":")[0])


def _last_parts(text: str, count: int) -> str:
    """Shorten a path to its last parts. Numbers, fractions and text without folders stay as they are."""
    parts = PurePath(text).parts
    return text if len(parts) <= count or _FRACTION.fullmatch(text) else str(PurePath(*parts[-count:]))


def _with_settings(name: str, settings: str, path_parts: int) -> str:
    if not settings:
        return name
    pairs = (setting.partition("=") for setting in split_outside_brackets(settings, ","))
    shown = ", ".join(key + equals + _last_parts(value, path_parts) for key, equals, value in pairs)
    return f"{name} ({shown})"


def _candidates(label: str) -> list[str]:
    """Give the possible names, from the shortest to the label. Changed parameters are always shown.

    Paths could identify an author, so they gain one folder at a time.
    """
    name, weight = split_weight(label)
    if weight != 1:
        return [*(f"{shorter} ×{weight:g}" for shorter in _candidates(name)), label]
    if record := record_of(label):
        return [_with_settings(record.display_name or record.name, label.partition(":")[2], 1), label]
    if not (address := split_address(label)):
        return [label]
    with_file = [
        _with_settings(f"{_last_parts(address.place, count)}:{address.name}", address.settings, count)
        for count in range(1, _MOST_PATH_PARTS + 1)
    ]
    return [_with_settings(address.name, address.settings, 1), *with_file, label]


def loss_names(labels: Iterable[str]) -> dict[str, Name]:
    """Return a unique display name for each label.

    For example, `kld:tau=1` becomes "KLD (tau=1)", and `losses/mine.py:fn` becomes "fn".
    """
    left = {label: _candidates(label) for label in labels}
    while True:
        uses = Counter(names[0] for names in left.values())
        alike = [names for names in left.values() if uses[names[0]] > 1 and len(names) > 1]
        if not alike:
            return {label: Name(label, names[0]) for label, names in left.items()}
        most = max(map(len, alike))  # so a user's class KLD gives way to the built-in KLD
        for names in alike:
            if len(names) == most:
                del names[0]
