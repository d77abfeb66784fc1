"""Model families: each is one package that implements `base.ModelFamily`, and one line in `registry`."""
