"""From a detectron2 config to a model. Importing this package registers the timm backbones and raydet's detectors.

`PRESETS` is the folder of the presets' config files.
"""

from pathlib import Path

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from raydet.model.architectures import aligned, rotated, timm_backbone

# iopath 0.1.9's telemetry prints a traceback in every process that opens a file through it.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)

PRESETS = Path(__file__).parent / "presets"

__all__ = ["PRESETS", "aligned", "rotated", "timm_backbone"]
