"""Decides which images are trained on and which are scored, so that a score comes from images that are new."""
