"""raydet's own detector and layers, and those that it adapts from other libraries."""
