"""Train PyTorch classifiers that hold against perturbed inputs, lying clients, or both.

Each name is imported on first use, so that the command line starts without loading torch.
"""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
