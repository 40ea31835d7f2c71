"""Adversarial fine-tuning of a model that a user already has. `pipeline.py` runs it."""
