"""What every layer uses: errors, paths, seeds, YAML, and messages between ranks."""
