"""The robustness audit. `audit.py` runs it, and docs/method.md describes its attacks."""
