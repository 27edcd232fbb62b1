"""A frozen model on a GPU, as two recordings that serve every later batch of the same shape."""

from collections.abc import Callable

from torch import Tensor, nn

from unswayed.adversarial.frozen import FrozenModel
from unswayed.core.devices import Precision
from unswayed.core.graphs import Replay


class RecordedModel:
    """Call it on a batch first, which also takes up the model's present weights."""

    def __init__(self, model: nn.Module, x: Tensor, precision: Precision) -> None:
        fixed = FrozenModel(model, x, precision)
        self.low_precision = fixed.low_precision
        self.logits = Replay(fixed, x)
        self.step = Replay(lambda x, target: fixed.uphill(target)(x), x, self.logits.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.logits(x)

    def uphill(self, target: Tensor) -> Callable[[Tensor], Tensor]:
        self.step.inputs[1].copy_(target)
        return self.step
