"""Language models: Motley's own decoder, and the fallback to transformers."""
