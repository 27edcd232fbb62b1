"""Each rule beside ByzFL's and the fastest other peer's, and screening beside one read."""

import byzfl
import torch
from byzpy.aggregators import coordinate_wise, geometric_wise, norm_wise
from byzpy.pre_aggregators.nnm import NearestNeighborMixing
from flwr.server.strategy import aggregate as flower
from krum.primitives.aggregators import brute, bulyan, krum, median, multikrum, trimmed_mean
from timing import print_row, take_turns

import unswayed as us

SIZES = [(10, 1000, 100), (20, 1_000_000, 3), (200, 100_000, 2)]
# The peers race on this share of the columns, so that the slowest do not take hours.
HEAT = 1 / 20


def from_byzpy(rule):
    return lambda x: rule.aggregate(list(x))


def from_krum(rule, **options):
    return lambda x: rule.aggregate(x, **options)


def from_flower(rule, *options):
    return lambda x: rule([([row], 1) for row in x.numpy()], *options)


def contenders(n, f):
    """Ours, ByzFL's and the others', for each rule."""
    byzpy_trimmed = coordinate_wise.CoordinateWiseTrimmedMean(f)
    yield (
        "Krum",
        us.Krum(f),
        byzfl.Krum(f),
        {
            "byzpy": from_byzpy(geometric_wise.Krum(f)),
            "krum": from_krum(krum.Krum, n=n, f=f),
            "Flower": from_flower(flower.aggregate_krum, f, 0),
        },
    )
    yield (
        "Median",
        us.Median(),
        byzfl.Median(),
        {
            "byzpy": from_byzpy(coordinate_wise.CoordinateWiseMedian()),
            "krum": from_krum(median.Median),
            "Flower": from_flower(flower.aggregate_median),
        },
    )
    yield (
        "Trimmed mean",
        us.TrimmedMean(f),
        byzfl.TrMean(f),
        {
            "byzpy": from_byzpy(byzpy_trimmed),
            "krum": from_krum(trimmed_mean.TrimmedMean, f=f),
            "Flower": from_flower(flower.aggregate_trimmed_avg, f / n),
        },
    )
    yield (
        "NNM, trimmed mean",
        us.NearestNeighborMixing(us.TrimmedMean(f), f),
        (lambda x: byzfl.TrMean(f)(byzfl.NNM(f)(x))) if n < 100 else None,  # It needs over 13 GB.
        {
            "byzpy": lambda x: byzpy_trimmed.aggregate(
                NearestNeighborMixing(f).pre_aggregate(list(x))
            )
        },
    )
    yield (
        "Multi-Krum",
        us.MultiKrum(f),
        byzfl.MultiKrum(f),
        {
            "byzpy": from_byzpy(geometric_wise.MultiKrum(f, n - f)),
            "krum": from_krum(multikrum.MultiKrum, n=n, f=f),
        },
    )
    yield (
        "Geometric median",
        us.GeometricMedian(),
        byzfl.GeometricMedian(),
        {"byzpy": from_byzpy(geometric_wise.GeometricMedian())},
    )
    yield (
        "Centered Clipping",
        us.CenteredClipping(100),
        byzfl.CenteredClipping(),
        {"byzpy": from_byzpy(norm_wise.CenteredClipping(c_tau=100, M=1))},
    )
    yield (
        "MeaMed",
        us.MeaMed(f),
        byzfl.Meamed(f),
        {"byzpy": from_byzpy(coordinate_wise.MeanOfMedians(f))},
    )
    yield "MoNNA", us.MoNNA(f), byzfl.MoNNA(f), {"byzpy": from_byzpy(geometric_wise.MoNNA(f))}
    yield "CAF", us.CAF(f), byzfl.CAF(f), {"byzpy": from_byzpy(norm_wise.CAF(f))}
    yield "Bulyan", us.Bulyan(f), None, {"krum": from_krum(bulyan.Bulyan, n=n, f=f)}
    if n < 100:
        yield (
            "MDA",
            us.MDA(f),
            byzfl.MDA(f),
            {
                "byzpy": from_byzpy(geometric_wise.MinimumDiameterAveraging(f)),
                "krum": from_krum(brute.Brute, n=n, f=f),
            },
        )
        yield "SMEA", us.SMEA(f), None, {"byzpy": from_byzpy(geometric_wise.SMEA(f))}


def on(x, rules):
    return {name: lambda rule=rule: rule(x) for name, rule in rules.items() if rule is not None}


for clients, length, repeats in SIZES:
    x = torch.randn(clients, length)
    narrow = x[:, : max(int(HEAT * length), 1000)].clone()
    for name, ours, from_byzfl, others in contenders(clients, clients * 3 // 20):
        heat = take_turns(on(narrow, others), 1) if len(others) > 1 else dict.fromkeys(others, 0)
        winner = min(heat, key=heat.get)
        rules = {"ours": ours, "ByzFL": from_byzfl, winner: others[winner]}
        times = take_turns(on(x, rules), repeats)
        peers = (f"{p} {t:,.2f} ms ({t / times['ours']:.1f}×)" for p, t in list(times.items())[1:])
        job = f"{name}, {clients} × {length:,}"
        print(f"{job}: ours {times['ours']:,.2f} ms; {'; '.join(peers)}", flush=True)

x = torch.randn(20, 10_000_000)
default, state = us.GuardedScreening(), us.GuardedScreening()(x).state
rules = {"one read": torch.sum, "Screening": us.Screening(1e4)}
rules["default, in a later round"] = lambda x: default(x, state)
print_row("20 × 10,000,000", take_turns(on(x, rules)), "one read")
