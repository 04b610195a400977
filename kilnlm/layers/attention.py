"""Another name for models.py, which is `models` in a checkout and `kilnlm.models` in an installed package.

It is that very module and not a copy of its names, so assigning to `kilnlm.layers.attention.rotate` takes effect.
"""

import sys

from models import NORM_EPS, Attention, rotate, rotation

__all__ = ["NORM_EPS", "Attention", "rotate", "rotation"]

sys.modules[__name__] = sys.modules[Attention.__module__]
