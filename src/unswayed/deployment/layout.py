"""Which of a model's tensors travel, and in what order."""

import hashlib

from torch import Tensor, nn

from unswayed.core import flat


class Layout:
    """Attributes:
    changing: The trainable weights and BatchNorm's statistics, which are sent every round.
    fixed: The model's other floating-point state, which is sent once.
    signature: Equal for two models exactly when their names and shapes agree.
    """

    def __init__(self, model: nn.Module) -> None:
        self.changing: list[Tensor] = [
            *flat.trainable(model).values(),
            *flat.running_statistics(model),
        ]
        sent = set(map(id, self.changing))
        state = model.state_dict(keep_vars=True)
        self.fixed = [t for t in state.values() if id(t) not in sent and t.is_floating_point()]
        described = [(name, tuple(t.shape), id(t) in sent) for name, t in state.items()]
        self.signature = hashlib.sha256(repr(described).encode()).hexdigest()


def as_sent(tensors: list[Tensor]) -> Tensor:
    return flat.flatten(tensors).float().cpu()
