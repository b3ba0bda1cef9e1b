"""One run's workers on Ray Train."""
