"""MMEngine imports `<scope>.registry` on meeting `type="rotloss.…"`, so configs need no `custom_imports`."""

from rotloss.integrations.mmrotate import MODELS

__all__ = ["MODELS"]
