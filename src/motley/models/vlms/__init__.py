"""Published vision-language models."""
