"""Definitions of the evaluation suites, installed as `tinychess.suites`."""
