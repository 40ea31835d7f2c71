"""The audit's attacks, and the state that they share."""
