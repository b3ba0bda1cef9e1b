"""`data.corrections`: a person's decisions on an audit, applied to the labels as they are read."""
