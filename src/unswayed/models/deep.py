"""VGG and the residual networks, in their forms for 32×32 images."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


def group_norm(channels: int) -> nn.Module:
    """Keeps no running statistics, so a federation has none for liars to corrupt."""
    return nn.GroupNorm(min(32, channels // 4), channels)


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def vgg11(channels: int, classes: int, norm: Norm) -> nn.Module:
    layers: list[nn.Module] = []
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in stage:
            layers += [_conv(channels, width), norm(width), _relu()]
            channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, *_head(channels, classes))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv(inputs, width, 3, stride), norm(width), _relu(), _conv(width, width), norm(width)
        )
        projection = [_conv(inputs, width, 1, stride), norm(width)] if inputs != width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class _PreActBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.activate = nn.Sequential(norm(inputs), _relu())
        self.branch = nn.Sequential(
            _conv(inputs, width, 3, stride), norm(width), _relu(), _conv(width, width)
        )
        self.shortcut = _conv(inputs, width, 1, stride) if inputs != width else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.branch(activated) + (x if self.shortcut is None else self.shortcut(activated))


def _stages(
    block: Callable[..., nn.Module], inputs: int, widths: Sequence[int], depth: int, norm: Norm
) -> list[nn.Module]:
    blocks = []
    for stage, width in enumerate(widths):
        for position in range(depth):
            blocks.append(block(inputs, width, 2 if stage and not position else 1, norm))
            inputs = width
    return blocks


def resnet18(channels: int, classes: int, norm: Norm) -> nn.Module:
    blocks = _stages(_Block, 64, (64, 128, 256, 512), 2, norm)
    return nn.Sequential(_conv(channels, 64), norm(64), _relu(), *blocks, *_head(512, classes))


def preact_resnet18(channels: int, classes: int, norm: Norm) -> nn.Module:
    blocks = _stages(_PreActBlock, 64, (64, 128, 256, 512), 2, norm)
    return nn.Sequential(_conv(channels, 64), *blocks, norm(512), _relu(), *_head(512, classes))


def wrn_34_10(channels: int, classes: int, norm: Norm) -> nn.Module:
    blocks = _stages(_PreActBlock, 16, (160, 320, 640), 5, norm)
    return nn.Sequential(_conv(channels, 16), *blocks, norm(640), _relu(), *_head(640, classes))
