"""From a conversation to tokens, through the model's own chat template."""
