"""The run folder and the sweep folder, on any pyarrow file system. docs/run-folder.md lists their files."""
