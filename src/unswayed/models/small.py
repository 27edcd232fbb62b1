"""Networks that train in minutes on a CPU."""

import math
from collections import OrderedDict

from torch import Tensor, nn


def mlp(shape: tuple[int, ...], classes: int, dropout: float = 0.0) -> nn.Module:
    """One hidden layer of 100."""
    layers = OrderedDict[str, nn.Module](
        flatten=nn.Flatten(),
        hidden=nn.Linear(math.prod(shape), 100),
        relu=nn.ReLU(),
        dropout=nn.Dropout(dropout),
        output=nn.Linear(100, classes),
    )
    return nn.Sequential(layers)


class SmallCNN(nn.Module):
    """The TRADES paper's MNIST network, with its authors' names for the weights.

    Images under 16 pixels a side are padded in each convolution, or nothing would be left.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        channels, *sides = shape
        padding = int(min(sides) < 16)
        lost = 4 * (1 - padding)
        area = math.prod(((side - lost) // 2 - lost) // 2 for side in sides)
        # Pooling commutes with ReLU, and leaves it a quarter of the work by going first.
        features = OrderedDict[str, nn.Module](
            conv1=nn.Conv2d(channels, 32, 3, padding=padding),
            relu1=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(32, 32, 3, padding=padding),
            pool1=nn.MaxPool2d(2),
            relu2=nn.ReLU(inplace=True),
            conv3=nn.Conv2d(32, 64, 3, padding=padding),
            relu3=nn.ReLU(inplace=True),
            conv4=nn.Conv2d(64, 64, 3, padding=padding),
            pool2=nn.MaxPool2d(2),
            relu4=nn.ReLU(inplace=True),
        )
        head = OrderedDict[str, nn.Module](
            fc1=nn.Linear(64 * area, 200),
            relu1=nn.ReLU(inplace=True),
            dropout=nn.Dropout(dropout),
            fc2=nn.Linear(200, 200),
            relu2=nn.ReLU(inplace=True),
            fc3=nn.Linear(200, classes),
        )
        self.feature_extractor, self.classifier = nn.Sequential(features), nn.Sequential(head)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.feature_extractor(x).flatten(1))
