"""The arena as tinychess reproduces it: the prompt format, move extraction and the opponent."""
