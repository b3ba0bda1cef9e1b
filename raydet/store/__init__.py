"""The run folder and the sweep folder, on any pyarrow file system. docs/reference/run-folder.md lists the files."""
