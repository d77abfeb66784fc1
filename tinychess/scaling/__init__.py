"""Scaling laws: points from runs or a CSV file, the fit, the optimal allocation of a budget, and figures."""
