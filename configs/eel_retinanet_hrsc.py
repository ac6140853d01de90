# The Elliptic Energy paper's RetinaNet-HBB on HRSC2016: 72 epochs, batch 2.
_base_ = "mmrotate::rotated_retinanet/rotated-retinanet-hbox-oc_r50_fpn_rr-6x_hrsc.py"

model = {
    "bbox_head": {
        "type": "RotatedRetinaHead",
        "loss_bbox_type": "kfiou",
        "loss_bbox": {"_delete_": True, "type": "rotloss.EELLoss", "k": 10, "lam": 1 / 2000},
    }
}

# The paper reports AP50, AP75 and the mean from 0.5 to 0.95.
val_evaluator = {"iou_thrs": [percent / 100 for percent in range(50, 100, 5)]}
test_evaluator = val_evaluator
