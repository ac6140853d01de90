"""Work on boxes other than a loss: IoU, NMS, label assignment and scoring."""
