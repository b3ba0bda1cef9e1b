"""Sparse R-CNN reads torchvision 0.25 as 0.2, and then imports what that old version had."""

from importlib import import_module
from unittest.mock import patch

with patch("torchvision.__version__", "0.9"):
    import_module("sparsercnn")
