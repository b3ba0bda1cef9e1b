"""Sweeps on Ray Tune. Each trial is a whole run, with its own workers and its own run folder."""
