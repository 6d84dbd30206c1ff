"""Images and audio: where they lie, their sizes, and their decoding."""
