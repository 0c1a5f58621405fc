"""The clock by which costs are counted."""

import os
import sys
from time import perf_counter


def device_seconds() -> float:
    """The time for which a GPU is held. Without one, the time that cores have worked, which other jobs leave alone."""
    torch = sys.modules.get("torch")  # commands that need no model start faster without it
    return perf_counter() if torch and torch.cuda.is_available() else sum(os.times()[:4])
