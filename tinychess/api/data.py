"""Preparing, describing and exporting real games."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tinychess.api.filter_file import FilterFile
from tinychess.errors import ConfigError, DataError
from tinychess.games.corpus import ALL_FILE_NAMES, Corpus, is_corpus
from tinychess.games.export import export_games, resolve_export_format
from tinychess.games.filters import (
    Filters,
    FilterSettings,
    get_explicit_settings,
    get_split_settings,
    require_filter_limits,
    resolve_filters,
)
from tinychess.games.games import SPLITS, Split
from tinychess.games.import_statistics import ERROR_STATUSES, ImportProgressCallback
from tinychess.games.locking import lock_corpus
from tinychess.games.manifest import MANIFEST_NAME
from tinychess.games.prepare import add_games, translate_cache_errors
from tinychess.games.reading.inputs import (
    Input,
    ReadOptions,
    find_inputs,
    get_source_corpora,
    list_source_names,
    may_hold_tables,
)
from tinychess.games.sources import NO_FILTERS, open_inputs
from tinychess.games.split_assignment import plan_splits
from tinychess.games.summary import CorpusDescription, compute_histograms
from tinychess.utils import files
from tinychess.utils.config import build_unknown_name_error, require


def _select_appended_inputs(corpus: Corpus, inputs: list[Input], filters: Filters, options: ReadOptions) -> list[Input]:
    """Return the inputs that `--append` must read: those that `corpus` has not recorded."""
    manifest = corpus.manifest
    require(manifest.filters == filters, f"{corpus.path} has other filters. Pass the same filters, or none.")
    new_inputs = [
        source for source in inputs if not any(source.matches_record(record, options) for record in manifest.sources)
    ]
    require(
        not new_inputs or not manifest.is_full,
        f"{corpus.path} is full: it has first_games={filters.first_games} games. Prepare a new --out.",
    )
    return new_inputs


def _select_remaining_inputs(
    corpus: Corpus, inputs: list[Input], filters: Filters, options: ReadOptions
) -> list[Input]:
    """Return the inputs after those of `corpus`, whose sources must be a prefix of `inputs`."""
    manifest = corpus.manifest
    is_prefix = (
        manifest.filters == filters
        and len(manifest.sources) <= len(inputs)
        and all(
            source.matches_record(record, options) for source, record in zip(inputs, manifest.sources, strict=False)
        )
    )
    require(
        is_prefix,
        f"{corpus.path} holds other games, or has other filters. Add to it with --append, or replace it with --force.",
    )
    errors = [location for status in ERROR_STATUSES for location in manifest.counts.locations.get(status.reason, [])]
    if options.strict and errors:
        raise DataError(f"{errors[0]} {corpus.path} was prepared without --strict, and skipped that game.")
    return inputs[len(manifest.sources) :]


def _require_corpus_directory(path: Path, force: bool) -> None:
    """Refuse a `path` that is not missing, empty or a corpus. With `force`, a corpus may lack its manifest."""
    require(path.is_dir() or not path.exists(), f"{path} is a file, and a corpus is a directory. Choose another --out.")
    if is_corpus(path):
        return
    unexpected_names = {child.name for child in path.glob("[!.]*")}
    if force:
        unexpected_names -= ALL_FILE_NAMES
    if unexpected_names:
        raise ConfigError(f"{path} holds {min(unexpected_names)}, which is not part of a corpus. Choose another --out.")


def _require_column_applicable(inputs: Sequence[Input], column: str | None) -> None:
    require(
        column is None or may_hold_tables(inputs),
        f"--column {column} has no effect: {inputs[0].name} is not a table. Remove the flag.",
    )


def _find_prepare_inputs(
    sources: Sequence[str], subset: str | None, split: str | None, filter_file: FilterFile
) -> list[Input]:
    inputs = find_inputs(sources, subset=subset, split=split)
    if not filter_file.subset and not filter_file.split:
        return inputs
    # As in training, a preset's subset and split select part of a data set, and do not apply to single files.
    if all(name == "-" or Path(name).is_file() or is_corpus(Path(name)) for name in list_source_names(sources)):
        return inputs
    return find_inputs(sources, subset=subset or filter_file.subset, split=split or filter_file.split)


def _choose_filters(settings: FilterSettings | None, append_target: Corpus | None, inputs: Sequence[Input]) -> Filters:
    """Return the filters to store. Unset split settings come from `append_target`, or the first source corpus."""
    if append_target is not None and settings is None:
        return append_target.manifest.filters
    corpora = get_source_corpora(inputs) if append_target is None else [append_target]
    filters = resolve_filters(settings or {}, corpora[0].manifest.filters if corpora else NO_FILTERS)
    require_filter_limits(filters)
    return filters


@translate_cache_errors()
def prepare(
    sources: Sequence[str],
    out: str | Path,
    filters: FilterSettings | None = None,
    *,
    append: bool = False,
    force: bool = False,
    subset: str | None = None,
    split: str | None = None,
    filter_file: FilterFile | None = None,
    allow_truncated: bool = False,
    options: ReadOptions | None = None,
    progress: ImportProgressCallback | None = None,
) -> Corpus:
    """Create a corpus in the directory `out`. An existing one is extended if its sources are a prefix of `sources`.

    `append` adds the sources that it lacks, under its own filters; `force` replaces it. `filters` is a Filters object
    or a mapping of its fields, and overrides `filter_file`. A game from a corpus keeps its split unless they set
    another `validation_share`, `test_share` or `split_by`.
    """
    require(not (append and force), "--append adds to a corpus and --force replaces it. Choose one.")
    directory = Path(out)
    options = options or ReadOptions()
    _require_corpus_directory(directory, force)
    settings = filters if filter_file is None else filter_file.filters | get_explicit_settings(filters or {})
    filter_file = filter_file or FilterFile({})
    inputs = _find_prepare_inputs(sources, subset, split, filter_file)
    _require_column_applicable(inputs, options.column)
    column = options.column or filter_file.column
    options = replace(options, column=column, allow_truncated=allow_truncated or options.allow_truncated)
    with lock_corpus(directory):
        _require_corpus_directory(directory, force)
        existing = Corpus(directory) if is_corpus(directory) and not force else None
        resolved_filters = _choose_filters(settings, existing if append else None, inputs)
        if existing is not None:
            select_inputs = _select_appended_inputs if append else _select_remaining_inputs
            inputs = select_inputs(existing, inputs, resolved_filters, options)
        plan = plan_splits(get_source_corpora(inputs), get_split_settings(settings or {}), allow_held_out_in_train=True)
        if existing is None:
            with files.atomic_directory_update(directory, ALL_FILE_NAMES) as temporary_directory:
                add_games(temporary_directory, inputs, resolved_filters, plan, options, progress)
        elif inputs:
            files.require_writable(directory / MANIFEST_NAME)
            add_games(directory, inputs, resolved_filters, plan, options, progress, existing)
        return Corpus(directory, verify=False)


@translate_cache_errors()
def describe_sources(
    sources: Sequence[str],
    *,
    column: str | None = None,
    allow_truncated: bool = False,
    progress: ImportProgressCallback | None = None,
) -> CorpusDescription:
    """Return the manifest and histograms of a corpus, or of any sources that can be prepared as one."""
    inputs = find_inputs(sources)
    _require_column_applicable(inputs, column)
    corpus = open_inputs(inputs, NO_FILTERS, ReadOptions(column=column, allow_truncated=allow_truncated), progress)
    return CorpusDescription(corpus.manifest, compute_histograms(corpus))


def _require_not_input(path: Path, inputs: Sequence[Input]) -> None:
    if not path.exists():
        return
    output_stat = path.stat()
    for source in inputs:
        is_input = any(os.path.samestat(output_stat, input_stat) for input_stat in source.stat_files())
        require(not is_input, f"{path} is an input of this export, which never replaces one. Choose another --out.")


@translate_cache_errors()
def export_sources(
    sources: Sequence[str],
    out: str | Path,
    *,
    split: Split | None = None,
    notation: str | None = None,
    column: str | None = None,
    allow_truncated: bool = False,
    force: bool = False,
    progress: ImportProgressCallback | None = None,
) -> int:
    """Write the games of `sources` to the file `out`, in the format of its suffix. Return the number of games."""
    output_path = Path(out)
    resolve_export_format(output_path, notation)  # refuse an unknown format before reading
    if split is not None and split not in SPLITS:
        raise build_unknown_name_error("split", split, SPLITS)
    inputs = find_inputs(sources)
    _require_column_applicable(inputs, column)
    _require_not_input(output_path, inputs)
    files.require_replaceable(output_path, force=force)
    corpus = open_inputs(inputs, NO_FILTERS, ReadOptions(column=column, allow_truncated=allow_truncated), progress)
    files.require_replaceable(output_path, force=force)  # again, because reading may take hours
    return export_games(corpus, output_path, split, notation)
