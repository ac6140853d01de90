# The Elliptic Energy paper's R3Det on HRSC2016: 72 epochs, batch 2.
# MMRotate ships no R3Det for this data set, so this is RetinaNet's data and schedule with DOTA's model.
_base_ = "eel_retinanet_hrsc.py"

# An import statement would switch MMEngine to its other config syntax, which has no `_base_`.
model = __import__("mmengine").Config.fromfile("{{ fileDirname }}/eel_r3det_dota.py").model
model["_delete_"] = True
model.bbox_head_init.num_classes = model.bbox_head_refine[0].num_classes = 1
model.bbox_head_init.loss_bbox.lam = model.bbox_head_refine[0].loss_bbox.lam = 1 / 2000
