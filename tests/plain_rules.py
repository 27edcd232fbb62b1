"""Each rule from its definition, in float64, with no regard for speed."""

import itertools

import numpy as np
from numpy.linalg import norm
from scipy.optimize import minimize


def distances(x):
    return norm(x[:, None] - x, axis=2)


def screening(x, radius):
    return x[(distances(x) <= radius).sum(1) >= len(x) / 2].mean(0)


def centered_clipping(x, radius, center=0):
    return center + np.mean([(m - center) * min(1, radius / norm(m - center)) for m in x], 0)


def trimmed_mean(x, f):
    return np.sort(x, 0)[f : len(x) - f].mean(0)


def around_median(x, size):
    nearest = np.argsort(abs(x - np.median(x, 0)), 0, kind="stable")[:size]
    return np.take_along_axis(x, nearest, 0).mean(0)


def krum_order(x, f):
    scores = np.sort(distances(x) ** 2, 1)[:, 1 : max(len(x) - f - 2, 1) + 1].sum(1)
    return np.argsort(scores, kind="stable")


def bulyan(x, f):
    left, chosen = list(x), []
    while len(chosen) < len(x) - 2 * f:
        chosen.append(left.pop(krum_order(np.array(left), f)[0]))
    return around_median(np.array(chosen), len(x) - 4 * f)


def geometric_median(x):
    def cost(weights):
        return norm(x - weights @ x, axis=1).sum()

    return minimize(cost, np.full(len(x), 1 / len(x)), tol=1e-12).x @ x


def best_subset(x, f, spread):
    return min(
        (x[list(s)] for s in itertools.combinations(range(len(x)), len(x) - f)), key=spread
    ).mean(0)


def caf(x, f):
    weights, found = np.ones(len(x)), []
    while weights.sum() > len(x) - 2 * f:
        mean = np.average(x, 0, weights)
        values, vectors = np.linalg.eigh(np.cov(x.T, aweights=weights, bias=True))
        found.append((values[-1], mean))
        tau = ((x - mean) @ vectors[:, -1]) ** 2
        weights = weights * (1 - tau / tau[weights > 0].max()).clip(0)
    return min(found, key=lambda pair: pair[0])[1]


def nearest_neighbor_mixing(x, f):
    return x[np.argsort(distances(x), 1)[:, : len(x) - f]].mean(1)


def adaptive_clipping(x, f):
    sizes = norm(x, axis=1)
    radius = np.sort(sizes)[::-1][int(2 * f / len(x) * (len(x) - f))]
    return x * np.minimum(1, radius / sizes)[:, None]


def guarded(x, center, radius, trail):
    reach = np.sort(distances(x), 1)[:, len(x) // 2]
    kept, offsets = reach <= 4 * upper_median(reach), x - center
    units = offsets / norm(offsets, axis=1)[:, None]

    def clipped(strengths):
        for i, z in enumerate(offsets):
            others = (j for j in range(len(x)) if kept[j] and j != i)
            crowd = 1 + sum(
                max(units[i] @ units[j], 0) * strengths[j] / strengths[i] for j in others
            )
            yield z * min(1, radius / crowd**0.5 / norm(z))

    pulls = np.array([*clipped(norm([*clipped(np.ones(len(x)))], axis=1))])
    along = pulls @ trail / norm(trail)
    chance = upper_median(norm(pulls, axis=1)) / len(trail) ** 0.5
    limit = max(4 * upper_median(abs(along)), 5 * chance)
    return center + (pulls * (limit / np.maximum(along, limit))[:, None])[kept].mean(0)


def upper_median(values):
    return np.sort(values)[len(values) // 2]
