"""RSDet's eight-parameter regression, as the second stage of a Faster R-CNN."""

from typing import Any

import torch
from mmdet.models.roi_heads.bbox_heads import Shared2FCBBoxHead
from mmdet.models.task_modules.coders import BaseBBoxCoder
from mmdet.structures.bbox import get_box_tensor, get_box_type
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import pad

from rotloss import order_corners
from rotloss.arguments import choice
from rotloss.integrations.mmrotate import MODELS, BoxLoss


def _sides(proposals: Tensor) -> Tensor:
    """Return the unit of the offsets. A label without area can be a proposal, so it is at least one pixel."""
    return (proposals[:, 2:] - proposals[:, :2]).clamp(min=1)


def _corners(proposals: Tensor) -> Tensor:
    """Return the (N, 4, 2) corners of upright boxes, in the order of `order_corners`."""
    left, top, right, bottom = proposals.unbind(1)
    return torch.stack([left, top, left, bottom, right, bottom, right, top], 1).unflatten(1, (4, 2))


class _CornerCoder(BaseBBoxCoder):
    """Encodes each corner as its offset from a corner of the proposal, in units of the proposal's sides."""

    encode_size = 8

    def encode(self, bboxes: Any, gt_bboxes: Any) -> Tensor:
        proposals = get_box_tensor(bboxes)
        corners = order_corners(gt_bboxes.convert_to("qbox").tensor).unflatten(1, (4, 2))
        return ((corners - _corners(proposals)) / _sides(proposals)[:, None]).flatten(1)

    def decode(self, bboxes: Any, bboxes_pred: Tensor, max_shape: Any = None) -> Any:
        """Return `QuadriBoxes`. Like MMRotate's coders, this does not clip them to `max_shape`."""
        proposals = get_box_tensor(bboxes)
        corners = _corners(proposals) + bboxes_pred.unflatten(1, (4, 2)) * _sides(proposals)[:, None]
        return get_box_type("qbox")[1](corners.flatten(1), clone=False)


@MODELS.register_module()
class EightParameterBBoxHead(Shared2FCBBoxHead):
    """A Faster R-CNN head that regresses the four corners of an object (Qian et al. 2021).

    The loss gets the decoded corners, and the upright proposal as its `anchor`. Labels may be `QuadriBoxes`
    or `RotatedBoxes`, with their corners in any order. NMS always runs on the quadrilaterals.

    Args:
        loss_bbox: The config of a rotloss loss that takes corners. The default is `rotloss.Modulated8pLoss`.
        predict_box_type: "qbox" to predict quadrilaterals, or "rbox" for the smallest rectangles around them.
        **settings: The settings of MMDetection's `Shared2FCBBoxHead`, except `bbox_coder` and
            `reg_decoded_bbox`.

    Examples:
        >>> bbox_head = dict(type="rotloss.EightParameterBBoxHead", num_classes=15, reg_class_agnostic=True)
    """

    def __init__(
        self, *, loss_bbox: dict[str, Any] | None = None, predict_box_type: str = "qbox", **settings: Any
    ) -> None:
        for key in ("bbox_coder", "reg_decoded_bbox"):
            if key in settings:
                raise TypeError(
                    f"EightParameterBBoxHead encodes its own targets, and takes no {key}. "
                    "If that key comes from a base config, add _delete_=True"
                )
        # MMDetection's defaults name no scope, and the scope that builds this head does not have them.
        defaults = {
            "loss_cls": {"type": "mmdet.CrossEntropyLoss"},
            "cls_predictor_cfg": {"type": "mmdet.Linear"},
            "reg_predictor_cfg": {"type": "mmdet.Linear"},
        }
        super().__init__(
            bbox_coder={"type": _CornerCoder},
            loss_bbox=loss_bbox or {"type": "rotloss.Modulated8pLoss"},
            predict_box_type=choice("predict_box_type", predict_box_type, ("qbox", "rbox")),
            **defaults | settings,
        )
        if not isinstance(self.loss_bbox, BoxLoss):
            raise TypeError(
                "EightParameterBBoxHead needs a rotloss loss that takes corners, such as "
                f"rotloss.Modulated8pLoss or rotloss.SmoothL18pLoss, not {type(self.loss_bbox).__name__}"
            )

    def loss(
        self,
        cls_score: Tensor | None,
        bbox_pred: Tensor | None,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        reduction_override: str | None = None,
    ) -> dict[str, Tensor]:
        losses = super().loss(cls_score, None, rois, labels, label_weights, None, None, reduction_override)
        if bbox_pred is None:
            return losses
        if not self.reg_class_agnostic:
            # Background rows have zero weight, so any class serves for them.
            rows = torch.arange(len(labels), device=labels.device)
            bbox_pred = bbox_pred.unflatten(1, (-1, 8))[rows, labels.clamp(0, self.num_classes - 1)]
        proposals = rois[:, 1:]
        pred, target = (self.bbox_coder.decode(proposals, x).tensor for x in (bbox_pred, bbox_targets))
        anchor = pad(torch.cat([(proposals[:, :2] + proposals[:, 2:]) / 2, _sides(proposals)], 1), (0, 1))
        losses["loss_bbox"] = self.loss_bbox(
            pred, target, bbox_weights, max(len(rois), 1), reduction_override, anchor=anchor
        )
        return losses

    def _predict_by_feat_single(
        self, *, rcnn_test_cfg: ConfigDict | None = None, **inputs: Any
    ) -> InstanceData:
        if rcnn_test_cfg is not None:
            # A base config's `nms_rotated` would read the first five coordinates as a box.
            rcnn_test_cfg = ConfigDict({**rcnn_test_cfg, "nms": {**rcnn_test_cfg.nms, "type": "nms_quadri"}})
        results = super()._predict_by_feat_single(rcnn_test_cfg=rcnn_test_cfg, **inputs)
        if self.predict_box_type == "rbox" and len(inputs["roi"]):
            corners = get_box_type("qbox")[1](results.bboxes.unflatten(1, (-1, 8)))
            results.bboxes = corners.convert_to("rbox").tensor.flatten(1)
        return results
