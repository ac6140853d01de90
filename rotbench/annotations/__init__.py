"""Read annotation and result files in many formats, and summarise the boxes that they hold."""

from rotbench.annotations.reader import read_boxes
from rotbench.annotations.records import Annotations
from rotbench.annotations.report import Profile, as_dict, profile, table

__all__ = ["Annotations", "Profile", "as_dict", "profile", "read_boxes", "table"]
