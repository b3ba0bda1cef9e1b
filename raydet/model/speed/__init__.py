"""Ways to run a model faster that do not change what it computes."""
