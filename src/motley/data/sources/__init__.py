"""Where a data set's files come from: the disk or the Hugging Face hub."""
