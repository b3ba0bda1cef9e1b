"""Cube R-CNN trains with pytorch3d's Python code alone, so its compiled part is left out."""

import sys
from unittest.mock import MagicMock

import pytorch3d

pytorch3d._C = sys.modules["pytorch3d._C"] = MagicMock()
