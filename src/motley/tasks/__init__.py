"""What a user asks for. Each module holds the function of its name."""
