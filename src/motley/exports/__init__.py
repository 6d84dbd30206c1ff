"""Writing a run as a folder that transformers loads, and checking that it computes the same."""
