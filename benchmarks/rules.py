"""Each rule beside ByzFL's, and the screening rules beside one read of the updates."""

import byzfl
import torch
from timing import print_row, take_turns

import unswayed as us


def pairs(f):
    mixing, trimmed = byzfl.NNM(f), byzfl.TrMean(f)
    return {
        "Krum": (us.Krum(f), byzfl.Krum(f)),
        "Median": (us.Median(), byzfl.Median()),
        "Trimmed mean": (us.TrimmedMean(f), trimmed),
        "NNM, trimmed mean": (
            us.NearestNeighborMixing(us.TrimmedMean(f), f),
            lambda x: trimmed(mixing(x)),
        ),
        "Geometric median": (us.GeometricMedian(), byzfl.GeometricMedian()),
        "Centered Clipping": (us.CenteredClipping(100), lambda x: byzfl.CenteredClipping()(x)),
    }


for clients, length, repeats in [(10, 1000, 200), (20, 1_000_000, 3), (200, 100_000, 1)]:
    x = torch.randn(clients, length)
    for name, (ours, peer) in pairs(clients * 3 // 20).items():
        if clients > 100 and name.startswith("NNM"):
            continue  # ByzFL's would need over 13 GB.
        times = take_turns(
            {"ByzFL": lambda p=peer, x=x: p(x), "ours": lambda r=ours, x=x: r(x)}, repeats
        )
        print_row(f"{name}, {clients} × {length:,}", times, "ByzFL")

x = torch.randn(20, 10_000_000)
contenders = {
    "Screening": lambda: us.Screening(1e4)(x),
    "default": lambda: us.GuardedScreening()(x),
}
print_row("20 × 10,000,000", take_turns({"one read": x.sum, **contenders}), "one read")
