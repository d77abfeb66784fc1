"""Sweep definitions and model presets, installed as `tinychess.search_spaces`."""
