"""Replaying a layout's steps in one process, and comparing the two."""
