"""What the method, the adapters and the benchmark share. It is not part of the public API."""
