"""Turn whatever clients sent into one matrix, and the aggregate back into the same form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unswayed.aggregators.gathered import Rows, gather
from unswayed.aggregators.outcome import Verdicts
from unswayed.core.errors import require


class _Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Replies:
    """The well-formed replies, and why the others are not.

    Attributes:
        rows: The floating-point values of each well-formed reply, in float32 or float64.
        senders: Which client sent each row.
        faults: The reason for each client that has no row.
        template: A correct reply, or None if a reply is just a row.
    """

    rows: Rows
    senders: Sequence[int]
    faults: dict[int, str]
    template: Any
    parts: list[dict[Any, Tensor]]

    def restore(self, value: Tensor, verdicts: Verdicts) -> Any:
        """Give a flat aggregate the form, shapes and types of a reply."""
        if self.template is None:
            return value
        if isinstance(self.template, Tensor) and self.template.is_floating_point():
            return value.reshape(self.template.shape).to(self.template.dtype)
        sent = zip(self.senders, self.parts, strict=False)
        trusted = [part for client, part in sent if client not in verdicts.dropped]
        template = _parts(self.template) or {}
        restored, start = {}, 0
        for key, like in template.items():
            if like.is_floating_point() or key is None:
                leaf = value[start : start + like.numel()].reshape(like.shape)
                leaf = leaf.to(like.dtype) if like.is_floating_point() else leaf
                start += like.numel()
            elif trusted:  # Counters and masks have no meaningful mean.
                votes = torch.stack([part[key] for part in trusted]).long()
                leaf = votes.median(0).values.to(like.dtype)
            else:
                leaf = torch.zeros_like(like)
            original = self.template if key is None else self.template[key]
            restored[key] = leaf if isinstance(original, Tensor) else leaf.cpu().numpy()
        if None in restored:
            return restored[None]
        return restored if isinstance(self.template, Mapping) else list(restored.values())


def read_replies(updates: Any, like: Any = None) -> Replies:
    """Accept an [n, ...] tensor or array, or a list of tensors, arrays, lists or dicts of them.

    A reply must match `like` in keys, shapes and types; by default, the most common reply.
    """
    if like is None and type(updates) is Tensor and _is_plain(updates):
        return Replies(updates, range(updates.shape[0]), {}, None, [])
    require(
        isinstance(updates, Tensor | np.ndarray | Sequence) and getattr(updates, "ndim", 2) >= 2,
        "Give one update for each client: an [n, d] tensor or array, or a list of tensors, "
        "arrays or state dicts.",
    )
    require(len(updates), "There are no updates. A rule needs at least 1 client.")
    matrix = _as_tensor(updates) if isinstance(updates, Tensor | np.ndarray) else None
    if matrix is not None and like is None:
        none = matrix.new_empty(0, dtype=torch.promote_types(matrix.dtype, torch.float32))
        same = matrix.dtype == none.dtype
        rows = matrix.flatten(1) if same else gather([[row] for row in matrix], none)
        return Replies(rows, range(len(rows)), {}, updates[0], [])

    parts = [_parts(update) for update in updates]
    forms = [_form(part) for part in parts]
    if like is None:
        like = updates[_most_common(forms)]
    template = _parts(like) or {}
    expected = _form(template)
    keys = [key for key, leaf in template.items() if leaf.is_floating_point() or key is None]
    require(keys, "The updates hold no floating-point values to aggregate.")
    faults = {i: _fault(form, expected) for i, form in enumerate(forms) if form != expected}
    senders = [i for i in range(len(updates)) if i not in faults]
    good = [parts[i] or {} for i in senders]
    wide = any(template[key].dtype == torch.float64 for key in keys)
    length, dtype = sum(template[k].numel() for k in keys), torch.float64 if wide else torch.float32
    none = template[keys[0]].new_empty(0, length, dtype=dtype)
    rows = gather([[part[key] for key in keys] for part in good], none) if good else none
    return Replies(rows, senders, faults, like, good)


def _is_plain(matrix: Tensor) -> bool:
    return (
        matrix.ndim == 2
        and matrix.shape[0] > 0
        and matrix.dtype in (torch.float32, torch.float64)
        and matrix.layout == torch.strided
        and not matrix.requires_grad
    )


def _as_tensor(leaf: Any) -> Tensor | None:
    try:
        if not isinstance(leaf, Tensor):
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
    except (TypeError, ValueError):
        return None
    return None if leaf.is_complex() or leaf.layout != torch.strided else leaf.detach()


def _parts(reply: Any) -> dict[Any, Tensor] | None:
    """A reply's tensors by key or position; a lone tensor has the key None."""
    leaves: Mapping[Any, Any]
    if isinstance(reply, Mapping):
        leaves = reply
    elif isinstance(reply, list | tuple) and any(isinstance(v, Tensor | np.ndarray) for v in reply):
        leaves = dict(enumerate(reply))
    else:
        leaves = {None: reply}
    tensors = {key: t for key, leaf in leaves.items() if (t := _as_tensor(leaf)) is not None}
    return tensors if len(tensors) == len(leaves) else None


_Form = frozenset[tuple[Any, _Part]]


def _form(parts: dict[Any, Tensor] | None) -> _Form:
    return frozenset((k, _Part(tuple(t.shape), t.dtype)) for k, t in (parts or {}).items())


def _most_common(forms: list[_Form]) -> int:
    ranked = Counter(form for form in forms if form).most_common(2)
    require(ranked, "No update is a tensor, an array, or a list or dict of them.")
    require(
        len(ranked) == 1 or ranked[0][1] > ranked[1][1],
        "The updates differ in keys, shapes or types, and no form is the most common. "
        "Pass like=a_correct_update to say which is right.",
    )
    return forms.index(ranked[0][0])


def _fault(form: _Form, expected: _Form) -> str:
    found, wanted = dict(form), dict(expected)
    if not found:
        return "wrong type"
    if found.keys() != wanted.keys():
        return "wrong keys"
    same_shapes = all(found[key].shape == part.shape for key, part in wanted.items())
    return "wrong type" if same_shapes else "wrong shape"
