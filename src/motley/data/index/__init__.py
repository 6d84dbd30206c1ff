"""The index: every sample of a data set as tokens, in cached Arrow tables."""
