"""The audit beside its peers, on other people's models and on this project's own."""
