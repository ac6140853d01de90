# The Elliptic Energy paper's RetinaNet-HBB on DOTA: 12 epochs, batch 2.
_base_ = "mmrotate::rotated_retinanet/rotated-retinanet-hbox-oc_r50_fpn_1x_dota.py"

model = {
    "bbox_head": {
        "type": "RotatedRetinaHead",
        "loss_bbox_type": "kfiou",
        "loss_bbox": {"_delete_": True, "type": "rotloss.EELLoss", "k": 10, "lam": 1 / 1000},
    }
}
