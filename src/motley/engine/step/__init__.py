"""One training step on one rank, from its actions to its update."""
