"""Reading people's own annotations, and describing them."""

from rotbench.annotations.profile import Profile, as_dict, profile, table
from rotbench.annotations.reader import read_boxes
from rotbench.annotations.records import Annotations

__all__ = ["Annotations", "Profile", "as_dict", "profile", "read_boxes", "table"]
