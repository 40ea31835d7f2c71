"""Adversarial training: `robust_loss`, its methods, and the attack behind them."""
