"""The undefended baseline."""

from dataclasses import dataclass

from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule


@dataclass(frozen=True)
class Mean(Rule):
    """The plain mean of the finite updates. One liar can move it anywhere."""

    uses_distances = False
    takes_weights = True

    def decide(self, points: Points, state: State) -> Decision:
        return Decision(points.located(points.mean()))
