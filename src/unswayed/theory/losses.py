"""The margin losses in the paper's table. Each has φ(0) = 1."""

import math

import torch
import torch.nn.functional as F

from unswayed.theory.transform import MarginLoss

HINGE = MarginLoss(lambda z: (1 - z).clamp(min=0), "hinge")
SIGMOID = MarginLoss(lambda z: 1 - torch.tanh(z), "sigmoid")
EXPONENTIAL = MarginLoss(lambda z: torch.exp(-z), "exponential")
LOGISTIC = MarginLoss(lambda z: -F.logsigmoid(z) / math.log(2), "logistic")
SQUARED = MarginLoss(lambda z: (1 - z) ** 2, "squared")

LOSSES = {loss.name: loss for loss in (HINGE, SIGMOID, EXPONENTIAL, LOGISTIC, SQUARED)}
