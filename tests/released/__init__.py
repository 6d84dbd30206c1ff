"""What the docs of 0.1.0 show keeps working. Names may be added here, but never changed or taken out."""
