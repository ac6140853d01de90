"""Any loss as a match cost of MMDetection's `HungarianAssigner`."""

from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from rotloss import cost_matrix, tensors
from rotloss.arguments import flag, number
from rotloss.fusion import FusedLoss
from rotloss.integrations.mmrotate import TASK_UTILS
from rotloss.nn import Loss


def _divide_lengths(boxes: Tensor, unit: float, dtype: torch.dtype) -> Tensor:
    boxes = boxes.to(dtype)
    return torch.cat([boxes[:, :4] / unit, boxes[:, 4:]], 1) if boxes.shape[1] == 5 else boxes / unit


@TASK_UTILS.register_module()
class BoxCost:
    """The loss between every prediction and every object, as a cost for Hungarian matching.

    Args:
        name: The name of a built-in loss, a fused loss, or a fused loss's "package.module:function".
        weight: The factor on the cost.
        image_units: Whether to divide all lengths by the image's longer side first. Use this for a cost
            that grows with the size of the boxes, such as a Chamfer distance.
        **settings: The loss's own parameters.

    Examples:
        >>> cost = dict(type="rotloss.BoxCost", name="kld", tau=1, weight=2)
        >>> assigner = dict(type="mmdet.HungarianAssigner", match_costs=[cost])
    """

    def __init__(
        self, name: str | FusedLoss, *, weight: float = 1.0, image_units: bool = False, **settings: Any
    ) -> None:
        if "reduction" in settings:
            raise TypeError("a match cost has a value for every pair, and takes no reduction")
        self.weight = number("weight", weight)
        self.image_units = flag("image_units", image_units)
        self.loss = Loss(name, **settings)

    @torch.no_grad()
    def __call__(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        img_meta: dict[str, Any] | None = None,
        **_: Any,
    ) -> Tensor:
        """Return the (predictions, objects) costs. Both `bboxes` hold boxes or corners, in pixels."""
        pred, target = get_box_tensor(pred_instances.bboxes), get_box_tensor(gt_instances.bboxes)
        if self.image_units:
            if img_meta is None or "img_shape" not in img_meta:
                raise ValueError("image_units=True needs the image's size: pass img_meta with its img_shape")
            unit, dtype = max(img_meta["img_shape"][:2]), tensors.working_dtype(pred, target)
            pred, target = _divide_lengths(pred, unit, dtype), _divide_lengths(target, unit, dtype)
        # An assigner is not a module, so nothing else moves a fused module's tensors with the model.
        return self.weight * cost_matrix(self.loss.to(pred.device), pred, target)

    def __repr__(self) -> str:
        return f"BoxCost({self.loss!r}, weight={self.weight}, image_units={self.image_units})"
