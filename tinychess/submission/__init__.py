"""Leaderboard entries: packaging, checking and publishing."""
