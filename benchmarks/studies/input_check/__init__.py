"""The error rates of the check of the input."""
