"""Reading people's own annotations, and describing them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rotbench.annotations.reader import read_boxes
    from rotbench.annotations.records import Annotations
    from rotbench.annotations.report import Profile, as_dict, profile, table

__all__ = ["Annotations", "Profile", "as_dict", "profile", "read_boxes", "table"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, because `rotbench --help` imports `formats` and must not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Annotations": "records", "read_boxes": "reader"}.get(name, "report")
    return getattr(import_module(f"{__name__}.{module}"), name)
