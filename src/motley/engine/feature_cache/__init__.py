"""A frozen encoder's features on disk, so that each item is encoded once."""
