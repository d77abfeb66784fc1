"""Training labels: legal moves and tactics from the rules, and moves and scores from a UCI engine."""
