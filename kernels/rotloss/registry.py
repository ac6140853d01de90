"""MMEngine imports `<scope>.registry` on meeting `type="rotloss.…"`, so configs need no `custom_imports`."""

from rotloss.integrations.mmrotate import MODELS, TASK_UTILS

__all__ = ["MODELS", "TASK_UTILS"]
