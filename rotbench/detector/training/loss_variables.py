"""A loss's ordinary variables in a checkpoint."""

from collections.abc import Iterable, Mapping

import torch

from rotbench.detector.training.packing import UNPACKABLE, Packed, pack, unpack
from rotbench.losses.snapshot import Content, Snapshot, owners_of, same_part


def _packable(now: Content, first: Content, known: dict[int, Packed], unsaved: list[str]) -> Content:
    """Return the parts that a checkpoint can hold, and describe the others in `unsaved`."""
    if not (isinstance(now, dict) and isinstance(first, dict)):
        return now
    parts = {}
    for key, part in now.items():
        if key in first and same_part(part, first[key]):
            part = first[key]
        if pack(key, known) is UNPACKABLE or pack(part, known) is UNPACKABLE:
            unsaved.append(key if isinstance(key, str) else f"a {type(part).__name__}")
        else:
            parts[key] = part
    return parts


class Variables(Snapshot):
    """A snapshot of the user's objects among these things, whose changes can be saved and loaded."""

    def __init__(self, things: Iterable[object], device: torch.device) -> None:
        super().__init__(owners_of(things))
        self._device = device

    def save(self) -> tuple[dict[str, Packed], list[str]]:
        """Return the contents that have changed, and a description of each part that cannot be saved."""
        known: dict[int, Packed] = {number: ("path", path, None) for number, path in self._paths.items()}
        unsaved: list[str] = []
        # `known` goes by `id`, so all contents must stay alive until the last one is packed.
        changed = self._changed()
        contents = {path: _packable(now, self._first[path], known, unsaved) for path, now in changed.items()}
        packed = {path: pack(content, known) for path, content in contents.items()}
        unsaved += [type(self._objects[path]).__name__ for path in packed if packed[path] is UNPACKABLE]
        return {path: each for path, each in packed.items() if each is not UNPACKABLE}, unsaved

    def load(self, saved: Mapping[str, Packed]) -> None:
        """Restore the saved variables, and reset every other object to its initial content."""
        known: dict[int, object] = {}
        paths = [path for path in self._first if path in saved]
        self.restore({path: unpack(saved[path], self._objects, self._device, known) for path in paths})
