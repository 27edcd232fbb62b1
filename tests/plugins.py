"""What a user might name with package.module:name."""

import os

import torch
from torch import nn


def tiny(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))


def with_batch_norm(classes=10):
    layers = [nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(32, classes))


def midrange(updates):
    return (updates.amax(0) + updates.amin(0)) / 2


def reverse(known, scale=1.0):
    return -scale * known.mean


def squared_error(model, x, y):
    logits = model(x)
    return (logits - torch.eye(logits.shape[1])[y]).square().mean()


def broken(updates):
    raise KeyError("a bug")


def fatal(updates):
    os._exit(9)
