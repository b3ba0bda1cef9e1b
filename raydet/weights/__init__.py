"""A model's starting weights, and the rows in them that belong to each class."""
