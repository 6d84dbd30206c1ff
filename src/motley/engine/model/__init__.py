"""A rank's shard of each part of the model: building, loading and compiling it."""
