"""Evaluation suites, their statistics, and the isolated process in which external code is scored."""
