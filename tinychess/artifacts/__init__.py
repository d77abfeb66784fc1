"""What tinychess stores: recipes, runs, checkpoints and entries, with their records, migrations and loading."""
