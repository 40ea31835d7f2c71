"""Checking what callers pass, and looking up choices by name."""
