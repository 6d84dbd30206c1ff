"""A run as one HTML page, with its pictures drawn in SVG. It needs no script and loads nothing."""
