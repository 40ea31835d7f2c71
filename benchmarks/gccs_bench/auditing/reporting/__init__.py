"""What an audit returns, and the files that it is saved in."""
