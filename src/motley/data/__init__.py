"""Readers, chat templates, media, the index and the order of samples. Knows no model."""
