"""The evaluation: blocks of examples, each put through a schedule of attacks."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unswayed.adversarial.attacks import Arena, Attack, Square
from unswayed.adversarial.chain import as_chain
from unswayed.adversarial.evaluation import masking
from unswayed.adversarial.evaluation.report import Report
from unswayed.adversarial.evaluation.schedules import Stage, as_stages
from unswayed.adversarial.frozen import frozen
from unswayed.adversarial.threats import Threat
from unswayed.core.checkpoints import load_checkpoint, save_checkpoint
from unswayed.core.devices import Precision, check_precision, device_of
from unswayed.core.errors import require
from unswayed.core.examples import Examples, as_examples
from unswayed.core.modules import has_layer, without_ddp
from unswayed.core.seeding import borrowed_global_stream, stream
from unswayed.core.world import ALONE, World

_BLOCK_VALUES = 1 << 24
_KEPT_BYTES = 1 << 28
# What bfloat16 may get wrong, as a share of the logits' size. Nearer misses are checked exactly.
_BFLOAT16_ROUNDING = 0.01

Block = dict[str, Any]


def evaluate(
    model: nn.Module,
    data: Any,
    threat: Threat,
    attack: str | Attack | Sequence[str | Attack] = "default",
    *,
    batch_size: int | None = None,
    precision: Precision = "auto",
    seed: int = 0,
    checkpoint: str | Path | None = None,
    progress: Callable[[float], None] | None = None,
    world: World = ALONE,
) -> Report:
    """Attack every example, and split the error into natural and boundary error.

    The model runs in evaluation mode, on the device where it is, and is left as it was.

    >>> report = evaluate(model, (x, y), Linf(8 / 255))
    >>> report.robust_accuracy

    Args:
        data: An (x, y) pair, a Dataset or a DataLoader.
        attack: "default" spends most on the examples nearest to falling. "standard" is
            AutoAttack's full budget. "quick" is for use during training, and overstates.
            An attack such as `PGD(40)`, or a list to run in turn, also works.
        batch_size: Examples in one pass through the model.
        precision: Of the search. The model as given, in float32, decides every verdict.
        checkpoint: A folder for finished work, from which a repeated call goes on.
        progress: Is told the share of the work that is done.
        world: The processes to split the examples over.
    """
    require(isinstance(model, nn.Module), f"The model must be an nn.Module, not {type(model)}.")
    require(isinstance(threat, Threat), f"The threat must be Linf(...) or L2(...), not {threat!r}.")
    require(batch_size is None or batch_size >= 1, "batch_size must be at least 1.")
    check_precision(precision)
    stages, examples = as_stages(attack), as_examples(data)
    require(len(examples), "There are no examples to evaluate.")
    values = max(examples.first(1).tensors()[0].numel(), 1)
    block_examples, batch_values = _sizes(model)
    size = min(block_examples, max(_BLOCK_VALUES // values, 32))
    blocks = torch.arange(len(examples)).tensor_split(math.ceil(len(examples) / size))
    for block in blocks:  # Bad data is refused before any time is spent.
        threat.check(examples.take(block)[0])
    batch_size = batch_size or min(max(batch_values // values, 16), block_examples)
    job = _Job(_widened(without_ddp(model)), threat, stages, batch_size, precision, seed)

    mine = list(enumerate(blocks))[world.share(len(blocks))]
    found, kept_bytes = [], 0
    for done, (number, block) in enumerate(mine):

        def tell(share: float, done: int = done) -> None:
            if progress is not None:
                progress((done + share) / len(mine))

        result = job.finish(number, *examples.take(block), checkpoint, tell)
        room = max(_KEPT_BYTES - kept_bytes, 0) // (4 * values)
        result |= {
            "points": result["points"][:room].clone(),
            "index": block[result["index"]][:room],
        }
        kept_bytes += result["points"].nbytes
        found.append(result)
    found = [block for blocks in world.gather(found) for block in blocks]
    name = attack if isinstance(attack, str) else " + ".join(s.attack.name for s in stages)
    return _report(str(threat), name, examples, found)


@dataclass(frozen=True)
class _Job:
    model: nn.Module
    threat: Threat
    stages: Sequence[Stage]
    batch_size: int
    precision: Precision
    seed: int

    def finish(
        self,
        number: int,
        x: Tensor,
        y: Tensor,
        folder: str | Path | None,
        progress: Callable[[float], None],
    ) -> Block:
        """A block's result, read from the checkpoint folder if the very same work is there."""
        path = None if folder is None else Path(folder) / f"{self._fingerprint(number, x, y)}.pt"
        if path is not None and path.exists():
            return load_checkpoint(path, "evaluation")
        device = device_of(self.model, x.device)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            borrowed_global_stream(self.seed, number, "model", device=device),
        ):
            dtype = next((p.dtype for p in self.model.parameters()), x.dtype)
            x = x.to(device, torch.promote_types(dtype, torch.float32), copy=True)
            result = self._attack(number, x, y.to(device, copy=True), progress)
        if path is not None:
            save_checkpoint(path, "evaluation", result)
        return result

    def _attack(
        self, number: int, x: Tensor, y: Tensor, progress: Callable[[float], None]
    ) -> Block:
        sample = x[: min(self.batch_size, 64)]
        chain = as_chain(self.model, sample, self.precision)
        # A small model gains less from bfloat16 than it loses by checking each near miss.
        with frozen(self.model, x, "float32" if chain else self.precision) as fast:
            found = masking.diagnose(self.model, fast, sample)
            search = chain.beside(fast) if chain and not found.signs else found.search
            classes = fast(x[:2]).shape[1]
            require(
                y.min() >= 0 and y.max() < classes,
                f"The labels span {int(y.min())} to {int(y.max())}, but the model has {classes} "
                f"classes. Number them from 0 to {classes - 1}.",
            )
            arena = Arena(
                self.model,
                search,
                self.threat,
                x,
                y,
                batch_size=self.batch_size,
                generator=stream(self.seed, number, "attack"),
                random=masking.RANDOM in found.signs,
                rounding=_BFLOAT16_ROUNDING if fast.low_precision else 0.0,
            )
            signs = list(found.signs)
            for done, stage in enumerate(self.stages if self.threat.epsilon else (), start=1):
                stage.run(arena, masked=not masking.UNRELIABLE.isdisjoint(signs))
                if masking.MISLEADING_GRADIENTS not in signs and self._gradients_mislead(arena):
                    signs.append(masking.MISLEADING_GRADIENTS)
                progress(done / len(self.stages))
        index = torch.tensor(sorted(arena.broken_by), dtype=torch.long)
        return {
            "correct": arena.correct.cpu(),
            "broken_by": [arena.broken_by.get(example) for example in range(len(x))],
            "index": index,
            "points": arena.best[index].cpu(),
            "masking": signs,
            "passes": arena.passes,
        }

    def _gradients_mislead(self, arena: Arena) -> bool:
        """Whether random search broke over a tenth of what gradients had left standing."""
        by_search = sum(name == Square.name for name in arena.broken_by.values())
        after_gradients = not isinstance(self.stages[0].attack, Square)
        return after_gradients and by_search > max((by_search + int(arena.open.sum())) / 10, 2)

    def _fingerprint(self, number: int, x: Tensor, y: Tensor) -> str:
        digest = hashlib.blake2b(f"{self!r} {number}".encode(), digest_size=16)
        for tensor in self._tensors(x, y):
            digest.update(
                tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
        return digest.hexdigest()

    def _tensors(self, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        yield from (x, y)
        if isinstance(self.threat.scale, Tensor):
            yield self.threat.scale
        for model in (self.model, *(getattr(s.attack, "source", nn.Module()) for s in self.stages)):
            yield from model.parameters()
            yield from model.buffers()


def _sizes(model: nn.Module) -> tuple[int, int]:
    """The most examples in a block, and input values in a batch."""
    if device_of(model).type == "cuda":  # It takes as long over few examples as over many.
        return 5000, 1 << 21
    # A convolution's activations are far larger than its input, and should stay in cache.
    return 500, 1 << 17 if has_layer(model, nn.Conv2d) else 1 << 19


def _widened(model: nn.Module) -> nn.Module:
    narrow = any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters())
    return copy.deepcopy(model).float() if narrow else model


def _report(threat: str, attack: str, examples: Examples, blocks: Sequence[Block]) -> Report:
    correct = torch.cat([block["correct"] for block in blocks])
    broken_by = [name for block in blocks for name in block["broken_by"]]
    return Report(
        threat,
        attack,
        examples.y.cpu(),
        correct,
        correct & torch.tensor([name is None for name in broken_by]),
        broken_by,
        torch.cat([block["points"] for block in blocks]),
        torch.cat([block["index"] for block in blocks]),
        list(dict.fromkeys(sign for block in blocks for sign in block["masking"])),
        sum(block["passes"] for block in blocks),
    )
