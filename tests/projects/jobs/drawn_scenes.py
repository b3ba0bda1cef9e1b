"""Registers the drawn scenes. Every process that imports this draws them for itself, and always the same."""

import atexit
import shutil
import tempfile

from tests.support import scenes

folder = tempfile.mkdtemp(prefix="scenes-")
atexit.register(shutil.rmtree, folder)
scenes.register(folder)
