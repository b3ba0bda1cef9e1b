"""Finds faults in the data, and mends those that have one right answer."""
