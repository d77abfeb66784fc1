"""The analysis of games and positions that a user names: reading them, and the records and PGN that result."""
