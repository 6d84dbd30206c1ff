"""The cost model: the time and memory of a step under a given setup."""
