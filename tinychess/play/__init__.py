"""A model as a player: in Python, as a UCI engine and in matches."""
