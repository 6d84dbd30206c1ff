"""The decoder and its families, encoders, projectors and LoRA: arithmetic and weight names, without ranks."""
