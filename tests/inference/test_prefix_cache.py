"""Lookup and eviction in the prefix cache."""

import numpy as np
import torch

from tinychess.inference import prefix_cache
from tinychess.inference.prefix_cache import PrefixCache

TOKEN_IDS = np.arange(100)


def fill_cache(cache, *token_counts):
    """The state for a prefix of n tokens is one fp32 value, n."""
    for token_count in token_counts:
        cache.store_state(TOKEN_IDS[:token_count], torch.tensor([float(token_count)]))
    return cache


def pop_all_prefixes(cache, token_ids):
    return [
        (prefix.token_count, prefix.state.item()) for prefix in iter(lambda: cache.pop_longest_prefix(token_ids), None)
    ]


def test_the_longest_prefix_is_returned_once():
    cache = fill_cache(PrefixCache(), 3, 8, 5, 12)
    assert pop_all_prefixes(cache, TOKEN_IDS[:8]) == [(8, 8), (5, 5), (3, 3)]
    assert pop_all_prefixes(cache, TOKEN_IDS[:20]) == [(12, 12)]


def test_different_tokens_do_not_match():
    cache = fill_cache(PrefixCache(), 3)
    assert cache.pop_longest_prefix(np.array([0, 1, 7, 3])) is None


def test_the_oldest_entries_are_evicted_above_max_entry_count():
    cache = fill_cache(PrefixCache(max_entry_count=2), 6, 2, 4)
    assert pop_all_prefixes(cache, TOKEN_IDS[:8]) == [(4, 4), (2, 2)]


def test_the_oldest_entries_are_evicted_above_the_byte_limit(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_MAX_BYTE_COUNT", 8)
    cache = fill_cache(PrefixCache(), 6, 2, 2, 4)
    assert pop_all_prefixes(cache, TOKEN_IDS[:8]) == [(4, 4), (2, 2)]
