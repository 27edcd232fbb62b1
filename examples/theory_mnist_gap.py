"""The upper bound's gap on MNIST's 1 against 3, for λ from 2 to 5. Writes gap.png.

Usage: python theory_mnist_gap.py [DATA]. The optimal risks are taken to be 0.
"""

import sys

import torch
from matplotlib.figure import Figure

import unswayed as us
from unswayed import theory

data = us.load_data(sys.argv[1] if len(sys.argv) > 1 else "mnist")
threat, lambdas, bounds = us.Linf(0.1), [2, 3, 4, 5], []


def ones_and_threes(examples):
    x, y = examples.subset(((examples.y == 1) | (examples.y == 3)).nonzero()[:, 0]).tensors()
    return x, (y == 3).long()


(x, y), test = ones_and_threes(data.train), ones_and_threes(data.test)
for lam in lambdas:
    torch.manual_seed(0)
    model = us.make_model("mlp", x.shape[1:], 1)
    objective = theory.BinaryTRADES(threat, theory.HINGE, lam, steps=5)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in torch.randint(len(x), (500, 64)):
        optimizer.zero_grad()
        objective(model, x[batch], y[batch]).backward()
        optimizer.step()
    bounds.append(
        bound := theory.upper_bound(model, test, threat, theory.HINGE, lam, attack="apgd")
    )
    print(
        f"λ = {lam}: {bound.left:.4f} ≤ {bound.accuracy_term:.4f} + {bound.boundary_term:.4f}, "
        f"a gap of {bound.gap:.4f}"
    )

figure = Figure(figsize=(5, 3.6), layout="constrained")
axes = figure.subplots()
terms = [b.accuracy_term for b in bounds], [b.boundary_term for b in bounds]
axes.stackplot(lambdas, *terms, labels=["ψ⁻¹ of the surrogate risk", "Boundary term"], alpha=0.5)
axes.plot(lambdas, [b.left for b in bounds], "ko-", label="Robust error")
axes.set(xlabel="λ", xticks=lambdas)
axes.legend()
figure.savefig("gap.png")
