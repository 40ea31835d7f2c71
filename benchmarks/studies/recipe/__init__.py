"""The search for a robust training recipe, and its comparison at equal time."""
