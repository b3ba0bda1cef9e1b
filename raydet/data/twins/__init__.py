"""Finds the images that are versions of one photo: saved again, resized, brightened, flipped, or named as copies."""
