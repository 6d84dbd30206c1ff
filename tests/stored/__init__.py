"""Runs as each checkpoint format left them, with their models and data. Never change one; add the next."""
