"""A robust rule in a NumPy FedAvg loop. The three marked lines are all that changes."""

import numpy as np
from scipy.special import softmax
from sklearn.datasets import load_digits

import unswayed as us  # 1

x, y = load_digits(return_X_y=True)
x, shards = x / 16, np.array_split(np.arange(1500), 8)
weights = [np.zeros((64, 10)), np.zeros(10)]


def local_change(rows):
    w, b = (array.copy() for array in weights)
    for _ in range(5):
        error = (softmax(x[rows] @ w + b, axis=1) - np.eye(10)[y[rows]]) / len(rows)
        w, b = w - x[rows].T @ error, b - error.sum(0)
    return [w - weights[0], b - weights[1]]


rule, result = us.GuardedScreening(), None  # 2
for _ in range(50):
    changes = [local_change(rows) for rows in shards]
    changes += [[-50 * array for array in changes[0]]] * 2  # Two liars.
    result = rule(changes, state=result and result.state)  # 3, in place of the mean
    weights = [array + change for array, change in zip(weights, result.value, strict=True)]

accuracy = np.mean((x[1500:] @ weights[0] + weights[1]).argmax(1) == y[1500:])
print(f"Accuracy {accuracy:.1%}. Kept: {result.kept.tolist()}")
