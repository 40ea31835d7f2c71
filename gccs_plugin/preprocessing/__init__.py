"""How pixels reach a network."""
