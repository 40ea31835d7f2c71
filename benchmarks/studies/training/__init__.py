"""The defaults of training, the loss on many classes, and hardening."""
