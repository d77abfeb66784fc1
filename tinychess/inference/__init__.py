"""Running a model on positions: the engine interface, generation and the prefix cache. It knows no model family."""
