"""Mask2Former insists on its CUDA extension at import, although it has a plain torch form to fall back on."""

import sys
from types import ModuleType

sys.modules.setdefault("MultiScaleDeformableAttention", ModuleType("MultiScaleDeformableAttention"))
