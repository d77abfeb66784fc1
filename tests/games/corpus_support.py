"""Helpers for the tests of corpora and their readers."""

import numpy as np


def read_all_games(store):
    return store.take(np.arange(len(store)))


def format_uci_games(games):
    """Return each game as one string of UCI moves."""
    return [" ".join(games.spelled(index)) for index in range(len(games))]


def read_uci_games(corpus):
    return format_uci_games(read_all_games(corpus.get_all_games()))


class ImportResult:
    """The `counts` of an import and its kept `games`, which `moves` holds as UCI strings."""

    def __init__(self, counts, corpus=None):
        assert counts.read == counts.kept + sum(counts.skipped.values())
        self.counts = counts
        self.skipped = counts.skipped
        self.corpus = corpus
        self.games = read_all_games(corpus.get_all_games()) if corpus else None
        self.moves = format_uci_games(self.games) if corpus else []
