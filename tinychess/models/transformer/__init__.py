"""The transformer family: a decoder-only model that is trained to predict the next token."""
