"""The entry point of every `--data` option: open a corpus, or prepare other sources once into the cache."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, count
from pathlib import Path

from tinychess.errors import DataError, WriteError
from tinychess.games.cache import CorpusCache, compute_key
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters, get_split_settings, require_filter_limits, resolve_filters
from tinychess.games.import_statistics import ImportProgressCallback
from tinychess.games.manifest import FORMAT_VERSION
from tinychess.games.prepare import add_games, create_cache_error, translate_cache_errors
from tinychess.games.reading.inputs import (
    Input,
    ReadOptions,
    find_inputs,
    get_source_corpora,
    list_source_names,
    may_hold_tables,
)
from tinychess.games.split_assignment import HASH_ONLY_PLAN, plan_splits
from tinychess.utils import files
from tinychess.utils.json_types import JsonValue

NO_FILTERS = Filters()
_TRUNCATION_FLAG = "--allow-truncated"


def _get_cache_directory(inputs: Sequence[Input], filters: Filters, options: ReadOptions) -> Path:
    # Stopped runs of release 0.1.0 find their corpora by this key.
    filter_values = {name: value for name, value in asdict(filters).items() if value or name != "player"}
    request: list[JsonValue] = [FORMAT_VERSION, filter_values, options.column, [source.address for source in inputs]]
    if options.allow_truncated:
        request.append(_TRUNCATION_FLAG)
    return files.get_cache_directory() / "corpora" / compute_key(request)


def _open_cached_corpus(
    inputs: Sequence[Input],
    requested_filters: Filters,
    options: ReadOptions,
    progress: ImportProgressCallback | None,
    resume_fingerprint: str | None,
) -> Corpus:
    corpora = get_source_corpora(inputs)
    filters = resolve_filters(requested_filters, corpora[0].manifest.filters if corpora else NO_FILTERS)
    plan = plan_splits(corpora, get_split_settings(requested_filters), allow_held_out_in_train=False)
    write_corpus = partial(add_games, inputs=inputs, options=options, progress=progress)
    directory = _get_cache_directory(inputs, requested_filters, options)
    with files.lock_directory(directory, wait=True):
        files.remove_temporary_files(directory)
        cache = CorpusCache(directory, inputs, options)
        if resume_fingerprint and (corpus := cache.find_corpus(resume_fingerprint)):
            return corpus
        corpus = cache.find_corpus() or cache.build_corpus(partial(write_corpus, filters=filters, plan=plan))
        if not resume_fingerprint or corpus.fingerprint.startswith(resume_fingerprint):
            return corpus
        hash_only_may_differ = corpora or (filters.keep_duplicates and filters.split_by == "id")
        if hash_only_may_differ and cache.is_repeatable:
            cache.build_corpus(partial(write_corpus, filters=requested_filters, plan=HASH_ONLY_PLAN), is_current=False)
        return cache.find_corpus(resume_fingerprint) or corpus


def open_inputs(
    inputs: Sequence[Input],
    filters: Filters,
    options: ReadOptions,
    progress: ImportProgressCallback | None = None,
    resume_fingerprint: str | None = None,
) -> Corpus:
    """Open resolved inputs as one corpus; see `open_games`."""
    corpora = get_source_corpora(inputs)
    if len(inputs) == 1 and corpora and filters in (NO_FILTERS, corpora[0].manifest.filters):
        return corpora[0]
    try:
        return _open_cached_corpus(inputs, filters, options, progress, resume_fingerprint)
    except WriteError as error:  # "Cannot write PATH: REASON.", where PATH is a temporary path in the cache
        reason = str(error).rpartition(": ")[2].partition(".")[0]
        raise create_cache_error(reason) from None


def _format_prepare_advice(sources: Sequence[str], flags: dict[str, str | None]) -> str:
    """Return advice with the commands that apply --allow-truncated, a flag that only `tinychess data` has."""
    candidates = chain(["corpus"], (f"corpus-{number}" for number in count(2)))
    output_name = next(name for name in candidates if not Path(name).exists())
    arguments = ["tinychess", "data", "prepare", *list_source_names(sources)]
    arguments += [f"{flag}={value}" for flag, value in flags.items() if value]
    command = shlex.join([*arguments, _TRUNCATION_FLAG, "--out", output_name])
    return f"To do so, run `{command}`, then pass --data {output_name}."


def open_games(
    sources: Sequence[str],
    filters: Filters = NO_FILTERS,
    *,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    allow_truncated: bool = False,
    progress: ImportProgressCallback | None = None,
    resume_fingerprint: str | None = None,
) -> Corpus:
    """Open corpora, files, directories, data sets or standard input (`-`) as one verified corpus.

    A game from a corpus keeps its split. Split settings in `filters` may hold out more games, but never move a
    held-out game into train. `subset` and `split` choose part of a data set. `progress` is called with the counts so
    far while games are read. Pass `.path` to another process to give it the same games.

    `resume_fingerprint` is the fingerprint, or a prefix of it, that a stopped run recorded. If an earlier release made
    that corpus from these same sources, it is returned instead of the current reader's corpus.
    """
    require_filter_limits(filters)
    options = ReadOptions(column=column, allow_truncated=allow_truncated)
    with translate_cache_errors():
        inputs = find_inputs(sources, subset=subset, split=split)
        try:
            return open_inputs(inputs, filters, options, progress, resume_fingerprint)
        except DataError as error:
            if allow_truncated or _TRUNCATION_FLAG not in str(error):
                raise
            flags = {"--subset": subset, "--split": split, "--column": column if may_hold_tables(inputs) else None}
            raise DataError(f"{error} {_format_prepare_advice(sources, flags)}") from None
