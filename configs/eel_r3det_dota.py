# The Elliptic Energy paper's R3Det on DOTA: 12 epochs, batch 2.
_base_ = "mmrotate::r3det/r3det-oc_r50_fpn_1x_dota.py"

_base_.model.bbox_head_init.loss_bbox_type = "kfiou"
_base_.model.bbox_head_init.loss_bbox = {"type": "rotloss.EELLoss", "k": 10, "lam": 1 / 1000}
_base_.model.bbox_head_refine[0].loss_bbox_type = "kfiou"
_base_.model.bbox_head_refine[0].loss_bbox = {"type": "rotloss.EELLoss", "k": 10, "lam": 1 / 1000}
