"""A strategy and a client helper for Flower's Message API."""

from unswayed.deployment import require_extra

require_extra("flower", "flwr")

from unswayed.deployment.flower.client import train_step  # noqa: E402
from unswayed.deployment.flower.strategy import RobustStrategy  # noqa: E402

__all__ = ["RobustStrategy", "train_step"]
