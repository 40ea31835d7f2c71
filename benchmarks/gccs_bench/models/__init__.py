"""Build networks by name, write checkpoints, and open models that were trained elsewhere."""
