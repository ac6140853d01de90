"""Train YOLO26n-OBB on exact GIoU: python examples/ultralytics_training.py DATA.yaml [EPOCHS [SIZE]]"""

import sys

from ultralytics import YOLO

from rotloss.integrations.ultralytics import accelerate, use_loss

if __name__ == "__main__":
    data, *numbers = sys.argv[1:]
    options = dict(zip(("epochs", "imgsz"), map(int, numbers), strict=False))

    model = accelerate(YOLO("yolo26n-obb.yaml"))
    use_loss(model, "skew_iou", mode="giou", exact_iou=True)
    model.train(data=data, **options)
