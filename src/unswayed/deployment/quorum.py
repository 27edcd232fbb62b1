"""How many replies a round needs."""

from unswayed.aggregators import MoNNA, Rule
from unswayed.core.errors import UnswayedError, require


def default_tolerance(sites: int) -> int:
    """The most liars that can neither outvote a quorum nor prevent one by staying away."""
    return (sites - 1) // 3


def quorum(sites: int, tolerate: int, rule: Rule) -> int:
    """A majority of the sites, and so many that `tolerate` liars are a minority of the replies."""
    require(
        2 * tolerate < sites,
        f"Outvoting {tolerate} liars takes {2 * tolerate + 1} sites, but there are {sites}. "
        "Lower tolerate or add sites.",
    )
    require(
        not isinstance(rule.core(), MoNNA),
        "MoNNA finds its trusted client by position, which absent sites would shift. "
        "Choose another rule.",
    )
    rule.check(sites)
    least = max(2 * tolerate + 1, sites // 2 + 1)
    for replies in range(sites - 1, least - 1, -1):
        try:
            rule.check(replies)
        except UnswayedError:
            return replies + 1
    return least
