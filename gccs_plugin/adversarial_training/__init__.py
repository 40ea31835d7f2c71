"""The parts of adversarial training that `robust_loss`, the table and hardening share."""
