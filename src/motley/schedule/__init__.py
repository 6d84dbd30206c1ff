"""A step as plain data: packs, placement, routes and actions, worked out from sizes alone."""
