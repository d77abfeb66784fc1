"""The training loop, its optimizers and its devices. It knows a model only through its `Objective`."""
