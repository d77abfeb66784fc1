"""Starting or resuming a run in its directory."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint
from tinychess.artifacts.directories import describe_changes, require_own_directory
from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import DataRecord, MachineRecord, RunRecord, StopReason
from tinychess.artifacts.seen_games import list_corpus_sources, select_unseen_games
from tinychess.errors import ConfigError, DataError, DivergedError
from tinychess.games.corpus import Corpus
from tinychess.games.games import LabelledGames, Split
from tinychess.games.mix import GameMixer
from tinychess.labels.store import load_labelled_games, summarize_labels
from tinychess.training.devices import DeviceConfig, configure_device
from tinychess.training.initialization import InitialModel, initialize_model
from tinychess.training.job import TrainingJob
from tinychess.training.memory import translate_memory_errors
from tinychess.training.stepper import Stepper
from tinychess.training.trainer import Trainer
from tinychess.utils import custom_code
from tinychess.utils.config import require
from tinychess.utils.files import lock_directory, remove_temporary_files
from tinychess.utils.json_types import JsonObject

_VALIDATION_SEED = 0  # the same in every run, so that validation losses are comparable

LabelledSplits = dict[Split, LabelledGames]


def summarize_data(corpus: Corpus | None, labelled_games: LabelledGames | None = None) -> DataRecord | None:
    """Return the record of the training games, and refuse a corpus that has none."""
    if corpus is None:
        return None
    game_count = len(corpus.split("train"))
    if not game_count:
        raise DataError(f"All {len(corpus)} of the games are held out, and none is left to train on. Give more games.")
    return DataRecord(
        fingerprint=corpus.fingerprint,
        sources=list_corpus_sources(corpus),
        games=game_count,
        corpus=str(corpus.path.resolve()),
        labels=None if labelled_games is None else summarize_labels(corpus, labelled_games),
    )


def _load_labelled_splits(job: TrainingJob) -> LabelledSplits:
    if not job.recipe.data.labelled:
        return {}
    if not job.corpus:
        raise ConfigError("data.labelled needs --data with a corpus that `tinychess data label` has labelled.")
    splits: tuple[Split, ...] = ("train", "validation")
    return {split: load_labelled_games(job.corpus, split) for split in splits}


def _build_identity(recipe: Recipe, data: DataRecord | None) -> JsonObject:
    """Return the values that must not change when a run is resumed."""
    data_identity = f"{data.games} games, {data.fingerprint[:12]}" if data else None
    # More games may be labelled while a run is stopped, but the card names one teacher for the whole run.
    teacher = f"{data.labels.engine} at depth {data.labels.depth}" if data and data.labels else None
    return recipe.to_table() | {"description": "", "--data": data_identity, "labels": teacher}


def _read_resumable_record(directory: Path, recipe: Recipe, data: DataRecord | None) -> RunRecord | None:
    """Return the record of the run to resume, which must have this `recipe` and `data`."""
    if not runs.has_checkpoint(directory):
        return None
    record = runs.read_run_record(directory)
    changes = describe_changes(_build_identity(record.parse_recipe(), record.data), _build_identity(recipe, data))
    require(
        not changes,
        f"{directory} holds a different run: {changes}. Choose another --out; --init {directory} starts from its "
        "weights.",
    )
    for name in (runs.BEST_CHECKPOINT, runs.LAST_CHECKPOINT):
        if (directory / name).is_file():
            load_checkpoint(directory / name)  # verifies it, before a new index could record a damaged file's hash
    return record


def _list_tokenizer_names(recipe: Recipe) -> set[str]:
    return {runs.TOKENIZER_DIRECTORY} if recipe.tokenizer.name == "pretrained" else set()


def _require_replaceable_sources(directory: Path, recipe: Recipe) -> None:
    """A run with no checkpoint may be started again with another recipe, which must not replace the user's files."""
    owned_names: set[str] = set()
    if record := runs.read_model_record(directory):
        previous_recipe = record.parse_recipe()
        owned_names = runs.list_source_names(directory, previous_recipe.custom_files)
        owned_names |= _list_tokenizer_names(previous_recipe)
    for name in sorted({*runs.collect_custom_files(recipe), *_list_tokenizer_names(recipe)} - owned_names):
        require(not (directory / name).exists(), f"{directory / name} is not part of the run. Choose another --out.")


def _build_trainer(
    job: TrainingJob, device_config: DeviceConfig, initial: InitialModel, labelled_splits: LabelledSplits
) -> Trainer:
    recipe = job.recipe
    corpus = job.corpus
    trained_hashes = initial.seen_games.trained
    torch.manual_seed(recipe.seed + (device_config.rank << 32))
    scorer = None
    if job.create_scorer and device_config.is_main_process:
        position_count = job.scored_position_count
        if position_count is None:
            position_count = recipe.schedule.scored_positions
        scorer = job.create_scorer(recipe.tokenizer.get_tokenizer(), corpus, position_count, trained_hashes)
    stepper = Stepper(initial.objective.train(), device_config)
    training_games = corpus.split("train") if corpus else None
    training_mixer = GameMixer(
        recipe.data, training_games, "train", recipe.seed, recipe.batch.games, labelled_splits.get("train")
    )
    validation_games = select_unseen_games(corpus, "validation", trained_hashes) if corpus else None
    validation_mixer = GameMixer(
        recipe.data,
        validation_games,
        "validation",
        _VALIDATION_SEED,
        recipe.batch.games,
        labelled_splits.get("validation"),
    )
    return Trainer(job, stepper, training_mixer, validation_mixer, scorer)


def _build_machine_record(device_config: DeviceConfig) -> MachineRecord:
    return MachineRecord(
        device=str(device_config.device),
        precision=device_config.precision,
        compile=device_config.compile,
        threads=device_config.threads,
        rank=device_config.rank,
        processes=device_config.processes,
        device_name=device_config.get_device_name(),
    )


def _finish_run(directory: Path, trainer: Trainer, record: RunRecord, stop_reason: StopReason) -> RunRecord:
    metrics = trainer.history.metrics
    record = replace(record, machine=replace(record.machine, compile=trainer.is_compiled))
    record = record.add_result(stop_reason, trainer.totals, metrics[-1] if metrics else None)
    if record.machine.rank == 0:
        trainer.write_tables()
        runs.write_run_record(directory, record)
        runs.write_index(directory)
    return record


def configure_job_device(job: TrainingJob) -> DeviceConfig:
    recipe = job.recipe
    return configure_device(recipe.model.family, job.device, job.precision, job.compile, recipe.parameter_count)


def run_training(job: TrainingJob) -> RunRecord:
    """Train in the job's directory, resuming from its checkpoint if it has one, and return the run's record."""
    recipe = job.recipe
    directory = job.directory
    device_config = configure_job_device(job)
    require_own_directory(directory, runs.RUN_RECORD, "run")
    labelled_splits = _load_labelled_splits(job)
    data = summarize_data(job.corpus, labelled_splits.get("train"))
    # A new run is initialised before the lock creates its directory, so that a refusal leaves nothing behind.
    initial = None if runs.is_run(directory) else initialize_model(recipe, job.corpus, directory)
    with lock_directory(directory) if device_config.is_main_process else nullcontext():
        previous_record = _read_resumable_record(directory, recipe, data)
        if previous_record and previous_record.is_finished and (directory / runs.INDEX_RECORD).is_file():
            return previous_record
        _require_replaceable_sources(directory, recipe)
        initial = initial or initialize_model(recipe, job.corpus, directory)
        with translate_memory_errors("loading the model"):
            trainer = _build_trainer(job, device_config, initial, labelled_splits)
        record = RunRecord(
            recipe=recipe.to_table(),
            params=recipe.parameter_count,
            flop_rates=trainer.flop_rates,
            data=data,
            ancestors=initial.ancestors,
            code=runs.get_code_version(),
            machine=_build_machine_record(device_config),
        )
        if previous_record:
            # A resumed run keeps its stored table: the keys that it lacks identify the values that it trains with.
            record = replace(record, recipe=previous_record.recipe, pre_anneal=previous_record.pre_anneal)
        device_config.synchronize_processes()
        if device_config.is_main_process:
            remove_temporary_files(directory)
            (directory / runs.INDEX_RECORD).unlink(missing_ok=True)
            if previous_record is None:
                runs.write_run_record(directory, record)
                runs.copy_sources(directory, recipe)
            initial.seen_games.write_files(directory)
        try:
            with custom_code.translate_user_errors("model.py"):
                stop_reason = trainer.run()
        except (KeyboardInterrupt, DivergedError) as error:
            _finish_run(directory, trainer, record, "diverged" if isinstance(error, DivergedError) else "interrupted")
            raise
        return _finish_run(directory, trainer, record, stop_reason)
