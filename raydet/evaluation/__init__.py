"""Inference over a validation set, scoring, and error analysis."""
