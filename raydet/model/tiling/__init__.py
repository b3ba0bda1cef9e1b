"""Prediction on tiles of a large image."""
