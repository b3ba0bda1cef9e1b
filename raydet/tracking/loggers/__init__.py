"""Experiment trackers: wandb, TensorBoard and MLflow."""
