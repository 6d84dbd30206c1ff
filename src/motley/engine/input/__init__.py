"""From an index to each rank's inputs for a step."""
