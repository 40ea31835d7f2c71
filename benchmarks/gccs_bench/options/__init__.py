"""One typed schema for the flags, config files, Python arguments and stored settings."""
