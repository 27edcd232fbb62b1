"""Build rules, poisons and objectives from the text that names them."""

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from unswayed.adversarial.objectives import AWP, MART, TRADES, PGDTraining
from unswayed.adversarial.threats import Threat
from unswayed.aggregators import RULES, WRAPPERS, Decision, Points, Rule, State
from unswayed.core.devices import Precision
from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import look_up, require_name
from unswayed.core.objective import Objective, Standard
from unswayed.experiment.settings import groups
from unswayed.poisons import POISONS, Knowledge, Memory, Poison

OBJECTIVES: dict[str, Any] = {
    "standard": Standard,
    "trades": TRADES,
    "pgd": PGDTraining,
    "mart": MART,
    "one-step": partial(PGDTraining, steps=1),
}


@dataclass(frozen=True)
class FunctionRule(Rule):
    """A user's function from [clients, values] to [values], as a rule."""

    function: Callable[[Tensor], Tensor]
    uses_distances = False

    def decide(self, points: Points, state: State) -> Decision:
        return Decision(self.function(points.matrix()))


@dataclass(frozen=True)
class FunctionPoison(Poison):
    """A user's function from what the liars know to what they send, as a poison."""

    function: Callable[[Knowledge], Tensor]

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return self.function(known), memory


def _build(kind: str, text: str, table: Mapping[str, Any], **offered: Any) -> Any:
    """Make `name` or `name(key=value, …)`. It takes whichever `offered` arguments it accepts."""
    parts = re.fullmatch(r"\s*([^()\s]+)\s*(?:\((.*)\))?\s*", text)
    try:
        given = tomllib.loads(f"arguments = {{{parts[2] or ''}}}")["arguments"]  # type: ignore[index]
    except (TypeError, tomllib.TOMLDecodeError) as error:
        raise UnswayedError(
            f"Cannot read the {kind} '{text}'. Write name or name(key=value, key=value)."
        ) from error
    assert parts is not None
    maker = look_up(kind, parts[1], table)
    if not isinstance(maker, type | partial):
        require(callable(maker) or isinstance(maker, Poison), f"'{parts[1]}' is no {kind}.")
        return partial(maker, **given) if given else maker
    parameters = inspect.signature(maker).parameters
    for name in given:
        require_name(f"argument of {parts[1]}", name, parameters)
    fixed = getattr(maker, "keywords", {})
    taken = {
        k: v for k, v in offered.items() if k in parameters and k not in fixed and v is not None
    }
    arguments = taken | given
    for name, parameter in parameters.items():
        option = "--epsilon" if name == "threat" else f"--{name}"
        how = option if name in offered else f"{parts[1]}({name}=...)"
        required = parameter.default is parameter.empty and "*" not in str(parameter)
        require(name in arguments or not required, f"The {kind} '{parts[1]}' needs {how}.")
    try:
        return maker(**arguments)
    except TypeError as error:
        raise UnswayedError(f"The {kind} '{text}' has a wrong argument: {error}.") from error


def make_rule(text: str, radius: float | None = None, tolerate: int | None = None) -> Rule:
    """`arc+nnm+trimmed-mean` applies its parts from left to right."""
    *wrappers, last = re.split(r"\+(?![^()]*\))", text)
    rule = _build("aggregator", last, RULES, radius=radius, tolerate=tolerate)
    require(
        radius is None or hasattr(rule, "radius"),
        f"The aggregator '{last}' takes no radius. Drop --radius, or use 'screening'.",
    )
    rule = rule if isinstance(rule, Rule) else FunctionRule(rule)
    for wrapper in reversed(wrappers):
        rule = _build("wrapper", wrapper, WRAPPERS, rule=rule, tolerate=tolerate)
    return rule


def make_poison(text: str) -> Poison:
    poison = _build("poison", text, POISONS)
    return poison if isinstance(poison, Poison) else FunctionPoison(poison)


def make_objective(
    settings: groups.Objective, threat: Threat | None, precision: Precision
) -> Objective:
    names = ("beta", "steps", "step_size", "final_step_size", "label_smoothing")
    options = {name: getattr(settings, name) for name in names} | {"start": settings.search_start}
    name = settings.objective or ("standard" if threat is None else "trades")
    objective = _build("objective", name, OBJECTIVES, threat=threat, precision=precision, **options)
    return AWP(objective, settings.awp) if settings.awp else objective
