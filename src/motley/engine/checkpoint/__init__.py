"""Saving a run, and resuming or starting from one."""
