"""The comparison on scarce data."""
