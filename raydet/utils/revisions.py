"""Which rules a run follows: how its data is read, and what its unset keys mean.

A run keeps the revision that it began with, in run.json, so that it resumes exactly even after a default has changed.
docs/run-folder.md lists what differs between revisions.
"""

FIRST = 1
CURRENT = 2
