"""The names of losses in legends and in tables for papers."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from rotbench.losses.catalogue import RECORDS, Record
from rotbench.losses.loading import split_address
from rotbench.losses.weighted import split_weight
from rotbench.output.tables import Name


def record_of(label: str) -> Record | None:
    """Return the record of a built-in loss with any parameters, unless the user has named it."""
    return RECORDS.get(split_weight(label)[0].partition(":")[0])


def _candidates(label: str) -> list[str]:
    """Give the possible names, from the shortest to the label. Changed parameters are always shown."""
    name, weight = split_weight(label)
    if weight != 1:
        return [*(f"{shorter} ×{weight:g}" for shorter in _candidates(name)), label]
    if record := record_of(label):
        names, settings = [record.display_name or record.name], label.partition(":")[2]
    elif address := split_address(label):
        names = [address.name, f"{PurePath(address.place).name}:{address.name}"]
        settings = address.settings
    else:
        return [label]
    return [*(f"{name} ({settings.replace(',', ', ')})" if settings else name for name in names), label]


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
