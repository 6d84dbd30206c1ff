"""What a run tells its user, and what it writes down about its steps."""
