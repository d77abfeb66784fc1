"""The rules of chess on bitboards, compiled by numba. They label and validate moves, and never ship in an entry."""
