"""Final error against the share of liars δ, with exact gradients. Writes quadratic.png.

Client i minimises ½‖w − c_i‖², with the c_i on a unit sphere. Adaptive IPM attacks both rules.
Screening gets the honest diameter as its radius, and Centered Clipping the best of several.
"""

import numpy as np
import torch
from matplotlib.figure import Figure

import unswayed as us
from unswayed.poisons import Knowledge

CLIENTS, LIARS = 40, [1, 2, 4, 8]


def final_error(make_rule, liars):
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(CLIENTS - liars, 20, generator=generator, dtype=torch.float64)
    centers = torch.nn.functional.normalize(centers - centers.mean(0))
    rule = make_rule(1.001 * torch.pdist(centers).max().item())
    w, state = torch.ones_like(centers[0]), us.State()
    for step in range(150):
        honest = w - centers
        lies, _ = us.AdaptiveIPM().forge(
            Knowledge(honest, liars, honest[:0], rule, state, generator), {}
        )
        result = rule(torch.cat([honest, lies]), state)
        w, state = w - 0.5 / (1 + step / 30) * result.value, result.state
    return (w - centers.mean(0)).square().sum().item()


errors = {
    "Screening": [final_error(us.Screening, liars) for liars in LIARS],
    "Centered Clipping": [
        min(
            final_error(lambda diameter, s=share: us.CenteredClipping(s * diameter), liars)
            for share in (0.25, 0.5, 1)
        )
        for liars in LIARS
    ],
}
figure = Figure(figsize=(5, 3.6), layout="constrained")
axes, shares = figure.subplots(), np.array(LIARS) / CLIENTS
for name, values in errors.items():
    label = f"{name}: slope {np.polyfit(np.log(shares), np.log(values), 1)[0]:.2f}"
    axes.loglog(shares, values, "o-", label=label)
    print(label)
axes.set(xlabel="Share of liars δ", ylabel="Final squared gradient norm")
axes.legend()
figure.savefig("quadratic.png")
