"""One writer for each format that a labelling tool takes. Each streams a `LabelSet`, and a reader reads it back."""
