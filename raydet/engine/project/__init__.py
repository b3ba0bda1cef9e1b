"""Runs a project's own trainer class, step and loader under raydet's hooks."""
