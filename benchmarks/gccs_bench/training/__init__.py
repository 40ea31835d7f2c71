"""Training a network with a defense."""
