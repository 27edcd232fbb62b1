"""One rank of a user's own DDP script. Rank 0 prints what it found as JSON."""

import copy
import json
import sys

import plugins
import torch
import torch.distributed as dist
from helpers import flat_weights
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import unswayed as us

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = us.load_data("digits")
x, y = us.partition(data.train, size)[rank].tensors()
found = {}

for objective in (us.TRADES(us.Linf(0.1)), us.AWP(us.TRADES(us.Linf(0.1)))):
    model, exchanges = plugins.with_batch_norm(), []
    wrapped = DistributedDataParallel(model)
    alone = copy.deepcopy(model)

    def counting(state, bucket):
        state.append(bucket.index())
        return allreduce_hook(None, bucket)

    wrapped.register_comm_hook(exchanges, counting)
    for step in range(3):
        for each in (wrapped, alone):
            torch.manual_seed(step)
            objective(each, x[:32], y[:32]).backward()
        if step == 0:
            expected = alone[1].weight.grad / size
            dist.all_reduce(expected)
            error = (model[1].weight.grad - expected).abs().max().item()
    found[type(objective).__name__] = {"exchanges": len(exchanges), "error": error}

model = us.make_model("mlp", (1, 8, 8), 10)
wrapped = DistributedDataParallel(model, bucket_cap_mb=0.001)
hook, optimizer = us.register_robust_hook(wrapped), torch.optim.SGD(model.parameters(), 0.2, 0.9)
for _ in range(150):
    batch = torch.randint(len(x), (32,))
    loss = us.Standard()(wrapped, x[batch], y[batch]) * (torch.nan if rank == 1 else 1)
    optimizer.zero_grad(), loss.backward(), optimizer.step()
everyone = [torch.empty_like(flat_weights(model)) for _ in range(size)]
dist.all_gather(everyone, flat_weights(model))
found["in step"] = all(weights.equal(everyone[0]) for weights in everyone)
found["kept"] = hook.last.kept.tolist()
found["accuracy"] = us.evaluate(wrapped, data.test, us.Linf(0)).accuracy
if rank == 0:
    with open(sys.argv[1], "w") as file:  # noqa: PTH123
        json.dump(found, file)
dist.destroy_process_group()
