"""From a record to the model's input: the mapper, flips, resizing and `augment`."""
