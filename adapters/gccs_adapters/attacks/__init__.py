"""Attacks as objects, for `attack` and the table. They are not part of the public API."""
