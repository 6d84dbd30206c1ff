"""One rank at work: executor, optimizer, prefetch, checkpoints and metrics."""
