"""DDP where only the first process has positives: torchrun --nproc-per-node 2 examples/pytorch_ddp.py"""

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the process group alive for good

import rotloss

dist.init_process_group("gloo")
torch.manual_seed(0)
features = torch.randn(8, 16)
target = torch.tensor([50.0, 50.0, 40.0, 10.0, 0.3]).expand(8, 5)
positive = torch.arange(8) < (3 if dist.get_rank() == 0 else 0)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 5))
criterion = rotloss.nn.KLDLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(3):
    optimizer.zero_grad()
    pred = target + model(features)
    # DDP averages gradients, so divide by the mean number of positives.
    positives = positive.sum() / dist.get_world_size()
    dist.all_reduce(positives)
    # With no rows the loss is a zero that is attached to the graph, so no process is left waiting.
    criterion(pred[positive], target[positive], avg_factor=positives).backward()
    optimizer.step()

print(f"{model.module.bias.tolist()}\n", end="")
# Gloo's threads end when nothing holds the group. One that is still running at exit can abort the process.
del model
dist.destroy_process_group()
