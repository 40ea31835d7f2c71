"""Running someone else's model exactly, on any device, without changing it."""
