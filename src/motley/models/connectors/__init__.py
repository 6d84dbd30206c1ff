"""Connectors, which turn an encoder's features into rows of the LLM's input."""
