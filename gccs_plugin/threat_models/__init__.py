"""What an attacker may change, and the gradient loop that searches those changes."""
