"""What a plugin needs to build on kilnlm's attention, under a name that works in a checkout and when installed.

The code is in models.py, which is `models` in a checkout and `kilnlm.models` in an installed package.
"""

from models import NORM_EPS, Attention, rotate

__all__ = ["NORM_EPS", "Attention", "rotate"]
