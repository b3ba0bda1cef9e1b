"""`raydet init`: finds a dataset's files, and writes a job that suits them."""
