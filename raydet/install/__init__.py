"""Puts detectron2 into an environment, and raydet onto a cluster. It imports neither detectron2 nor torch."""
