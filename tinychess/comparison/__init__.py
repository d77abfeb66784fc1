"""Comparing recipes over several seeds: groups of runs, intervals, tables and figures."""
