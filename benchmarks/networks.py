"""Networks for MNIST that only the recipes use."""

from torch import nn

from unswayed.models.classifier import Classifier


def _standardised(*layers):
    return Classifier(nn.Sequential(*layers), [0.1307], [0.3081], axes=3)


def strided_cnn():
    """Small enough to train some dozens of times on a CPU."""
    return _standardised(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 10),
    )


def bucketing_paper():
    """The network of Karimireddy, He and Jaggi (ICLR 2022)."""
    return _standardised(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )
