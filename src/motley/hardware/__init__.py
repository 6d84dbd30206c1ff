"""A machine in a few figures: presets, files, and measuring the local device."""
