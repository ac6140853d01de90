"""Check, time and compare losses for rotated boxes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rotbench.checks.run import verify

__version__ = "0.2.0"
__all__ = ["verify"]


def __getattr__(name: str) -> Any:
    """Import `verify` on first use. It needs PyTorch, which `rotbench --help` should not wait for."""
    if name != "verify":
        raise AttributeError(f"module 'rotbench' has no attribute {name!r}")
    from rotbench.checks.run import verify

    return verify
