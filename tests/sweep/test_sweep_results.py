"""The table of tokenizers, winners that cannot be entered, added time, and fine-tuning."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from eval_models import call_main
from html_support import ParsedPage
from support import TINY_SETTINGS, write_evaluated_pgn, write_pgn
from sweep_support import format_space, shorten_long_runs, use_in_process_worker, write_space

import tinychess
from tinychess.api.data import prepare
from tinychess.api.label import label_from_evaluations
from tinychess.api.sweep import Listener, sweep
from tinychess.artifacts.ancestry import read_ancestors
from tinychess.artifacts.runs import TRAINED_GAMES, read_hashes, read_run_record
from tinychess.errors import ConfigError
from tinychess.games.filters import Filters
from tinychess.sweep.scoring import measure_model


@pytest.fixture(autouse=True)
def use_short_sweeps(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    use_in_process_worker(monkeypatch)
    shorten_long_runs(monkeypatch)


def write_grid(*tokenizer_names):
    return write_space(Path(), format_space("stop.steps = 2\ngrid = true", dict.fromkeys(tokenizer_names, "")))


def read_entry_files():
    return {path.name: path.read_bytes() for path in Path("entry").iterdir()}


def set_compared_illegalities(monkeypatch, previous, new):
    """Runs of three steps make no legal move, so their comparison needs other results than their own."""
    illegalities = iter([previous, new])

    def measure_with_next_illegality(*arguments):
        measurement, scores = measure_model(*arguments)
        return replace(measurement, illegality_sums={"diverse": {"game": (1, next(illegalities))}}), scores

    monkeypatch.setattr("tinychess.sweep.extension.measure_model", measure_with_next_illegality)


def test_best_trial_that_cannot_be_entered_loses_and_the_table_says_why(monkeypatch, capsys):
    space_path = write_grid("san", "square-pair")
    # The last candidate does not learn, so the SAN trial is at least as good, and as trial 0 it would win a tie.
    space_path.write_text(f"{space_path.read_text()}\noptimizer.muon_lr = 1e-9\noptimizer.adamw_lr = 1e-9")
    result = sweep(space_path, out="entry")
    winner, san = result["tokenizers"]
    assert (winner["tokenizer"], winner["best_trial"]["number"]) == ("square-pair", result["winner"])
    assert san["best_trial"]["value"] <= winner["best_trial"]["value"]
    assert san["best_trial"]["model_params"] == read_run_record(Path("entry.sweep/trials/trial-0")).params

    _, output, _ = call_main(monkeypatch, capsys, "sweep", space_path, "--out", "entry")
    for text in (output, ParsedPage(Path(result["report"]).read_text()).text):
        assert "1x16" in text
        assert "scored in SAN; cannot be entered: the arena reads a move as two squares" in text


def test_sweep_of_only_san_trains_and_scores_its_winner_and_compare_takes_it(monkeypatch, capsys):
    space_path = write_grid("san", "square-pair")
    result = sweep(space_path, tokenizer="san", out="san")
    assert result["entry"] is None
    assert not Path("san").exists()
    assert read_run_record(Path(result["run"])).step == 3
    assert result["score"]["suites"]["diverse"]["notation"] == "san"

    status, output, _ = call_main(monkeypatch, capsys, "sweep", space_path, "--tokenizer", "san", "--out", "san")
    assert status == 0
    assert "No entry: the arena reads" in output
    with pytest.raises(ConfigError, match="holds a different sweep: --tokenizer"):
        sweep(space_path, tokenizer="square-pair", out="san")

    comparison = tinychess.compare("san.sweep", suites="diverse", positions=2)
    assert [run.run for group in comparison.groups for run in group.runs] == [result["run"]]
    assert any("scored in SAN" in note for note in comparison.notes)


def test_added_time_keeps_the_trials_and_replaces_the_entry_only_with_a_better_one(monkeypatch):
    def interrupt_sweep(_):
        raise KeyboardInterrupt

    space_path = write_grid("square-pair")
    first_result = sweep(space_path, time="5m", out="entry")
    first_files = read_entry_files()

    set_compared_illegalities(monkeypatch, previous=0.1, new=0.2)
    result = sweep(space_path, time="6m", out="entry")
    assert result["entry_kept"]
    assert (result["run"], result["score"]) == (first_result["run"], first_result["score"])
    assert read_entry_files() == first_files

    set_compared_illegalities(monkeypatch, previous=0.1, new=0.05)
    with pytest.raises(KeyboardInterrupt):
        sweep(space_path, time="7m", out="entry", listener=Listener(winner_chosen=interrupt_sweep))
    assert read_entry_files() == first_files
    result = sweep(space_path, time="7m", out="entry")
    assert not result["entry_kept"]
    assert result["trials"] == first_result["trials"]
    assert [stage.name for stage in read_ancestors(Path("entry"))] == ["trial-0", "winner"]
    assert Path(result["run"]).name == "winner-3"
    assert read_entry_files()["model.safetensors"] != first_files["model.safetensors"]
    assert sweep(space_path, time="7m", out="entry") == result


def test_init_gives_every_trial_the_parents_model_ancestry_and_seen_games():
    settings = TINY_SETTINGS["transformer"] | {"tokenizer.name": "square-pair", "model.width": 24}
    games_path = write_pgn(Path("games.pgn"), 30)
    tinychess.train("transformer", data=games_path, steps=1, settings=settings, out="parent")
    searches = {"uci": "", "square-pair": "params = [50_000], model.layers = [2, 3], optimizer.clip = [0.5]"}
    space_path = write_space(Path(), format_space("stop.steps = 2\ngrid = true", searches))

    with pytest.raises(ConfigError, match="another shape of model"):
        sweep(init="parent", settings={"model.width": 32}, out="entry")
    with pytest.raises(ConfigError, match="names a square-pair model"):
        sweep(init="parent", tokenizer="uci", out="entry")
    assert not Path("entry.sweep").exists()

    result = sweep(space_path, init="parent", out="entry")
    assert [trial["label"] for trial in result["trials"]] == ["transformer square-pair 1x24"]
    assert [stage.name for stage in read_ancestors(Path("entry"))] == ["parent", "trial-0"]
    parent_hashes = read_hashes(Path("parent"), TRAINED_GAMES)
    assert len(parent_hashes) > 0
    assert np.array_equal(read_hashes(Path("entry"), TRAINED_GAMES), parent_hashes)
    assert sweep(space_path, init="parent", out="entry") == result


def test_strength_objective_needs_labels_and_ranks_by_agreement_with_them():
    space_path = write_grid("square-pair")
    games_path = write_evaluated_pgn(Path("games.pgn"), 20)
    corpus = prepare([str(games_path)], "corpus", Filters(validation_share=0.3))
    for options, message in (
        ({"objective": "strength", "data": "corpus"}, "tinychess data label"),
        ({"objective": "human"}, "needs --data"),
        ({"objective": "strenght"}, "Did you mean strength"),
    ):
        with pytest.raises(ConfigError, match=message):
            sweep(space_path, out="entry", **options)
    assert not Path("entry.sweep").exists()

    label_from_evaluations(corpus.path, [str(games_path)])
    result = sweep(space_path, data="corpus", objective="strength", out="entry")
    (trial,) = result["trials"]
    assert trial["value"] == 1 - trial["scores"]["engine_match"]
    with pytest.raises(ConfigError, match="objective"):
        sweep(space_path, data="corpus", objective="legality", out="entry")
