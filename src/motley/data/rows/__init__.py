"""From a row of a data file to conversations. Every key is read, known to be harmless, or reported."""
