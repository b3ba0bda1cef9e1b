"""Mask2Former's panoptic mapper imports one function of panopticapi, which is not on PyPI."""

import sys
from types import ModuleType

utils = sys.modules.setdefault("panopticapi.utils", ModuleType("panopticapi.utils"))
utils.rgb2id = lambda colours: colours.astype("int32") @ (1, 256, 256**2)
sys.modules.setdefault("panopticapi", ModuleType("panopticapi"))
