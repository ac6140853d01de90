# RSDet's two-stage experiment: its five-parameter modulated loss on the rotated Faster R-CNN, on DOTA.
_base_ = "mmrotate::rotated_faster_rcnn/rotated-faster-rcnn-le90_r50_fpn_1x_dota.py"

model = {
    "roi_head": {
        "bbox_head": {
            "type": "RotatedShared2FCBBoxHead",
            "loss_bbox_type": "kfiou",
            # Unscaled deltas, as in the paper's Eq. 4: the loss takes its centre term from them.
            "bbox_coder": {"target_stds": (1.0, 1.0, 1.0, 1.0, 1.0), "norm_factor": None},
            "loss_bbox": {"_delete_": True, "type": "rotloss.Modulated5pLoss"},
        }
    }
}
