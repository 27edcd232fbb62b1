"""One TRADES step in the user's own loop, beside torchattacks' TPGD and the same outer loss."""

import copy

import torch
import torch.nn.functional as F
import torchattacks
import torchvision
from timing import print_row, take_turns

import unswayed as us
from unswayed.core.devices import has_fast_bfloat16, pick_device

CASES = [
    ("mlp", (1, 28, 28), 128, 10),
    ("small-cnn", (1, 28, 28), 128, 40),
    ("resnet18", (3, 32, 32), 32, 10),
    ("vgg11", (3, 32, 32), 64, 10),
    ("torchvision's resnet50", (3, 96, 96), 16, 10),
    ("torchvision's mobilenet_v2", (3, 96, 96), 16, 10),
]
device = pick_device()
if device.type == "cuda":
    CASES += [("resnet18", (3, 32, 32), 128, 10), ("wrn-34-10", (3, 32, 32), 128, 10)]


def make_model(name, shape):
    if name.startswith("torchvision"):
        return torchvision.models.get_model(name.split()[1], num_classes=10)
    return us.make_model(name, shape, 10)


def stepper(model, objective, x, y):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step():
        loss = objective(model, x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peer_objective(model, steps):
    attack = torchattacks.TPGD(model, eps=0.03, alpha=0.007, steps=steps)

    def objective(model, x, y):
        perturbed = attack(x, y)
        clean = model(x)
        kl = F.kl_div(model(perturbed).log_softmax(1), clean.softmax(1), reduction="batchmean")
        return F.cross_entropy(clean, y) + 6 * kl

    return objective


def tuned_peer_objective(model, steps):
    """What a user who knows the tricks can get from torchattacks."""
    objective = peer_objective(model.to(memory_format=torch.channels_last), steps)
    return torch.autocast(device.type, torch.bfloat16)(objective)


precisions = ["float32"]
if has_fast_bfloat16(device.type):
    precisions.append("auto" if device.type == "cpu" else "bfloat16")
else:
    print("This device has no bfloat16 instructions, so only float32 is timed.")
for name, shape, batch, steps in CASES:
    x, y = torch.rand(batch, *shape, device=device), torch.randint(10, (batch,), device=device)
    model = make_model(name, shape).to(device)
    contenders = {"torchattacks": stepper(model, peer_objective(model, steps), x, y)}
    if len(precisions) > 1:
        tuned = copy.deepcopy(model)
        contenders["torchattacks, tuned"] = stepper(tuned, tuned_peer_objective(tuned, steps), x, y)
    for precision in precisions:
        trades = us.TRADES(us.Linf(0.03), steps=steps, step_size=0.007, precision=precision)
        contenders[precision] = stepper(copy.deepcopy(model), trades, x, y)
    times = take_turns(contenders, 30 if name == "mlp" else 3 if device.type == "cpu" else 11)
    print_row(f"{name}, batch {batch}, {steps} steps", times, "torchattacks")
