"""Searches over tokenizers, model sizes and training settings with optuna."""
