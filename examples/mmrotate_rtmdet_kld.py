_base_ = "mmrotate::rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"

_base_.model.bbox_head.loss_bbox = {"type": "rotloss.KLDLoss", "tau": 1, "sqrt": False, "loss_weight": 2}
