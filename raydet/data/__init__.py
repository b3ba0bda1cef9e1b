"""Files, to records, to image weights, to a batch plan, to a loader."""
