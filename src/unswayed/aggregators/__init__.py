"""Rules that combine clients' updates when some of them lie."""

from unswayed.aggregators.caf import CAF
from unswayed.aggregators.centered_clipping import CenteredClipping
from unswayed.aggregators.coordinatewise import MeaMed, Median, TrimmedMean
from unswayed.aggregators.geometric_median import GeometricMedian
from unswayed.aggregators.guarded import GuardedScreening
from unswayed.aggregators.krum import Bulyan, Krum, MultiKrum
from unswayed.aggregators.mean import Mean
from unswayed.aggregators.outcome import Aggregate, Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import NobodyKeptWarning, Rule
from unswayed.aggregators.screening import Screening
from unswayed.aggregators.subsets import MDA, SMEA, MoNNA
from unswayed.aggregators.wrappers import AdaptiveRobustClipping, Bucketing, NearestNeighborMixing

RULES: dict[str, type[Rule]] = {
    "guarded-screening": GuardedScreening,
    "screening": Screening,
    "mean": Mean,
    "centered-clipping": CenteredClipping,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "meamed": MeaMed,
    "geometric-median": GeometricMedian,
    "krum": Krum,
    "multi-krum": MultiKrum,
    "bulyan": Bulyan,
    "mda": MDA,
    "smea": SMEA,
    "monna": MoNNA,
    "caf": CAF,
}
WRAPPERS: dict[str, type[Rule]] = {
    "nnm": NearestNeighborMixing,
    "bucketing": Bucketing,
    "arc": AdaptiveRobustClipping,
}

__all__ = [
    "CAF",
    "MDA",
    "RULES",
    "SMEA",
    "WRAPPERS",
    "AdaptiveRobustClipping",
    "Aggregate",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Decision",
    "GeometricMedian",
    "GuardedScreening",
    "Krum",
    "MeaMed",
    "Mean",
    "Median",
    "MoNNA",
    "MultiKrum",
    "NearestNeighborMixing",
    "NobodyKeptWarning",
    "Points",
    "Rule",
    "Screening",
    "State",
    "TrimmedMean",
]
