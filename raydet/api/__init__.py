"""The commands as functions, one file for each: from a job or a run to its result."""
