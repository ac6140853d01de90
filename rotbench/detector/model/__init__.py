"""The RSDet network, its pretrained weights, and detection with it."""
