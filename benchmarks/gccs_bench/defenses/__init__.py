"""Defenses: the parts that they are made of, and their names."""
