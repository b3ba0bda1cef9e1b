"""A run on the driver: resolving its job, the dry run, and its folder's record."""
