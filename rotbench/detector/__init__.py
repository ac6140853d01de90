"""RSDet, trained with any loss. It needs torchvision, so only `rotbench train` imports it."""
