"""One module for each subcommand. Its `run` takes checked options, and returns what to print."""
