"""What is minimised. An objective sees the model only through its head."""
