# RSDet's two-stage experiment with eight-parameter regression: the head predicts four corners, on DOTA.
_base_ = "mmrotate::rotated_faster_rcnn/rotated-faster-rcnn-le90_r50_fpn_1x_dota.py"

_base_.model.roi_head.bbox_head = {
    "type": "rotloss.EightParameterBBoxHead",
    "in_channels": 256,
    "fc_out_channels": 1024,
    "roi_feat_size": 7,
    "num_classes": 15,
    "reg_class_agnostic": True,
    "loss_bbox": {"type": "rotloss.Modulated8pLoss"},
}
_base_.model.test_cfg.rcnn.nms.type = "nms_quadri"

# Train on DOTA's quadrilaterals as they are labelled, without the step that makes rectangles of them.
del _base_.train_dataloader.dataset.pipeline[2]
_base_.model.rpn_head.bbox_coder.type = "DeltaXYWHQBBoxCoder"
_base_.model.train_cfg.rpn.assigner.iou_calculator.type = "QBbox2HBboxOverlaps2D"
_base_.model.train_cfg.rcnn.assigner.iou_calculator.type = "QBbox2HBboxOverlaps2D"

# Score quadrilaterals against quadrilaterals, as DOTA's server does.
del _base_.val_dataloader.dataset.pipeline[3]
del _base_.test_dataloader.dataset.pipeline[3]
_base_.val_evaluator.predict_box_type = _base_.test_evaluator.predict_box_type = "qbox"
