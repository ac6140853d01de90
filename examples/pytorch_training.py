"""Fit upright anchors to rotated boxes with the Elliptic Energy Loss, under autocast."""

import torch

import rotloss

torch.manual_seed(0)
target = torch.rand(64, 5) * torch.tensor([20, 20, 40, 10, 2]) + torch.tensor([90, 90, 50, 15, -1])
anchor = torch.tensor([100.0, 100.0, 60.0, 25.0, 0.0]).expand(64, 5)
features = torch.eye(64)

model = torch.nn.Linear(64, 5, bias=False)
criterion = rotloss.nn.EELLoss(lam=1e-3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cpu")


def predict() -> torch.Tensor:
    deltas = model(features).float()  # half precision cannot hold pixel coordinates
    centres = anchor[:, :2] + deltas[:, :2] * anchor[:, 2:4]
    return torch.cat([centres, anchor[:, 2:4] * deltas[:, 2:4].exp(), deltas[:, 4:]], dim=1)


before = rotloss.skew_iou(predict(), target).mean().item()
for _ in range(150):
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        loss = criterion(predict(), target, anchor=anchor)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
after = rotloss.skew_iou(predict(), target).mean().item()
print(f"mean IoU went from {before:.2f} to {after:.2f}")
