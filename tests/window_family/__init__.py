"""A third model family, which exists to show that one directory and one registration are enough."""
