"""Loading search spaces, and refusing invalid or ineffective ones before anything is written."""

import pytest
from sweep_support import SPACE_TOML, write_space

from tinychess.api.sweep import sweep
from tinychess.artifacts.presets import list_shipped_files, read_preset
from tinychess.artifacts.recipe import apply_recipe_changes, parse_recipe
from tinychess.errors import ConfigError
from tinychess.sweep.applicability import require_effective_space
from tinychess.sweep.dimensions import IntegerRange, Range, list_boundary_values
from tinychess.sweep.plan import list_enqueued_trials
from tinychess.sweep.restriction import Restriction
from tinychess.sweep.space import load_space, locate_space


def list_models(space):
    return [(candidate.family_name, *candidate.tokenizer_names) for candidate in space.candidates]


def build_first_recipe(candidate):
    values = {key: list_boundary_values(dimension)[0] for key, dimension in candidate.dimensions.items()}
    return candidate.build_recipe(values | candidate.list_first_trials()[0])


def test_default_space_tries_each_tokenizer_and_leaves_the_transformer_to_the_flags():
    assert list_models(load_space("quick")) == [
        ("board", name) for name in ("piece-square", "square-pair", "uci", "san")
    ]
    assert list_models(load_space("quick", Restriction(tokenizer="san"))) == [("board", "san")]
    assert list_models(load_space("quick", Restriction(tokenizer="piece-uci"))) == [("transformer", "piece-uci")]
    assert list_models(load_space("quick", changes={"tokenizer.name": "uci"})) == [("board", "uci")]


@pytest.mark.parametrize("family", ["board", "transformer"])
@pytest.mark.parametrize("tokenizer", ["square-pair", "uci", "san"])
def test_first_trial_of_the_default_space_is_the_tokenizers_preset(family, tokenizer):
    (candidate,) = load_space("quick", Restriction(family=family, tokenizer=tokenizer)).candidates
    preset = f"{family}-{tokenizer}" if f"{family}-{tokenizer}" in list_shipped_files("presets") else family
    expected = parse_recipe(apply_recipe_changes(read_preset(preset), {"tokenizer.name": tokenizer}))
    assert build_first_recipe(candidate) == expected


@pytest.mark.parametrize("family", ["board", "transformer"])
def test_params_flag_gives_every_tokenizer_the_same_size(family):
    for candidate in load_space("quick", Restriction(family=family, parameter_count=700_000)).candidates:
        for recipe in (build_first_recipe(candidate), *candidate.build_boundary_recipes()):
            assert 686_000 <= recipe.parameter_count <= 700_000


def test_first_trial_fits_a_cap_below_the_presets_size():
    (candidate,) = load_space("quick", Restriction(tokenizer="piece-uci"), max_params=400_000).candidates
    assert build_first_recipe(candidate).parameter_count <= 400_000


def test_tokenizer_flag_replaces_a_search_over_tokenizers(tmp_path):
    space = load_space(write_space(tmp_path), Restriction(tokenizer="san"))
    (candidate,) = space.candidates
    assert {recipe.tokenizer.name for recipe in candidate.build_boundary_recipes()} == {"san"}
    assert candidate.list_first_trials() == [{"optimizer.adamw_lr": 0.01}, {"optimizer.adamw_lr": 1e30}]
    require_effective_space(space, tmp_path, {}, has_data=False)


def test_relative_range_and_its_first_value_are_factors_of_the_presets_value(tmp_path):
    text = """[[candidates]]
        preset = "transformer"
        first = [{ optimizer.clip = 0.5 }]
        search.optimizer.clip = { low = 0.25, high = 2, relative = true }
        search.batch.games = { low = 0.5, high = 2, relative = true }
    """
    changes = {"optimizer.clip": 4.0, "batch.games": 10}
    space = load_space(write_space(tmp_path, text), changes=changes)
    (candidate,) = space.candidates
    assert candidate.dimensions == {"optimizer.clip": Range(low=1, high=8), "batch.games": IntegerRange(low=5, high=20)}
    assert candidate.list_first_trials() == [{"optimizer.clip": 2.0, "batch.games": 10}]
    require_effective_space(space, tmp_path, changes, has_data=False)


@pytest.mark.parametrize("name", sorted(list_shipped_files("spaces")))
def test_shipped_space_is_valid_and_has_a_first_trial(name):
    space = load_space(name)
    assert list_enqueued_trials(space, seed=0)
    require_effective_space(space, locate_space(name), {}, has_data=False)


@pytest.mark.parametrize(("max_params", "minimum", "maximum"), [(None, 980_000, 1_000_000), (0, 2_940_000, 3_000_000)])
def test_solver_exceeds_a_million_parameters_only_without_a_cap(tmp_path, max_params, minimum, maximum):
    path = write_space(tmp_path, SPACE_TOML + "params = [3_000_000]\n")
    (candidate,) = load_space(path, max_params=max_params).candidates
    assert minimum <= candidate.build_recipe({"params": 3_000_000}).parameter_count <= maximum


@pytest.mark.parametrize(
    ("old_text", "new_text", "cause"),
    [
        ("[0.01, 1e30]", "{ low = 2, high = 1 }", "low .* is above high"),
        ("[0.01, 1e30]", "[-1.0]", "must be 0 or more"),
        ("[0.01, 1e30]", "0.01", "must be a list of choices"),
        ("[0.01, 1e30]", "[0.01]", "lies outside what is searched"),
        ('"square-pair", "san"]', '"square-pair", "san", "sam"]', "Unknown tokenizer 'sam'"),
        ("search_share", "serch_share", "Did you mean search_share"),
        ('preset = "transformer"', "", "candidates.preset is missing"),
        ("[candidates.search]", "[candidates.search]\nparams = [10]", "fits 10 parameters"),
        ("[candidates.search]", "[candidates.search", "not valid TOML"),
        ("[candidates.search]", "[candidates.search]\nstop.steps = [10, 20]", "search.stop.steps has no effect"),
        ("[candidates.search]", "stop.steps = 10\n[candidates.search]", "settings.stop.steps has no effect"),
        ("[candidates.search]", "seed = 3\n[candidates.search]", "settings.seed has no effect"),
        ("[candidates.search]", "loss.mates = 3\n[candidates.search]", "settings.loss.mates has no effect"),
        ("[candidates.search]", "[candidates.search]\nloss.maps = [1, 2]", "search.loss.maps has no effect"),
        ("[candidates.search]", "[candidates.search]\ndata.human = [0.1, 0.2]", "there is no --data"),
        ("[candidates.search]", "[candidates.search]\nschedule.validations = [1, 2]", "validated in the same way"),
        ("[candidates.search]", "[candidates.search]\nloss = {}", "search.loss.low is missing"),
        ("first =", "winner = { optimizer.table_lr = 2 }\nfirst =", "winner.optimizer.table_lr has no effect"),
        ("first =", "winner = { batch.micro_batches = 2 }\nfirst =", "it multiplies 0"),
        ("first =", "winner = { batch.games = 100000 }\nfirst =", "batch.games must be at most"),
        ("first =", "winner = { batch.games = inf }\nfirst =", "must be at most"),
        ("first =", 'tokenizers = ["uci"]\nfirst =', "tokenizers sets tokenizer.name"),
        ("first =", 'min_trial_time = "soon"\nfirst =', "is not a duration"),
        ("trial_share", "candidate_share = 0.8\ntrial_share", "candidate_share must be above 0 and at most"),
        ("[0.01, 1e30]", "{ low = 0, high = 1, relative = true }", "a relative low must be above 0"),
        ("[0.01, 1e30]", "[0.01, 1e30]\nseed = { low = 1, high = 2, relative = true }", "seed is relative"),
        ("first =", "base = { seed = 1 }\nfirst =", "base is not a setting"),
        ("trial_positions = 20", "trial_positions = 1e12", "trial_positions must be at most"),
        ("trial_positions = 20", "rescoring_rounds = -1", "rescoring_rounds must be 0 or more"),
        ("final_positions = 20", "final_positions = 1e12", "final_positions must be at most"),
        ("[candidates.search]", "[candidates.search]\nparams = [1e15]", "params must be at most"),
    ],
)
def test_invalid_space_is_refused_before_anything_is_written(tmp_path, old_text, new_text, cause):
    path = write_space(tmp_path, SPACE_TOML.replace(old_text, new_text))
    with pytest.raises(ConfigError, match=cause):
        sweep(path, out=tmp_path / "entry")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"settings": {"stop.steps": 5}}, "--set stop.steps has no effect"),
        ({"settings": {"seed": 5}}, "--seed sets it"),
        ({"space": "gpu-hour", "tokenizer": "piece-uci", "settings": {"model.layers": 2}}, "searches it"),
        ({"tokenizer": "sam"}, "No candidate has the tokenizer 'sam'. Choose from piece-square"),
        ({"tokenizer": "piece-uci", "family": "board"}, "No board candidate has the tokenizer"),
        ({"tokenizer": "uci", "settings": {"tokenizer.name": "san"}}, "are one setting"),
        ({"params": "2M"}, "--params is over the cap"),
        ({"params": 10}, "fits 10 parameters"),
        ({"init": "missing"}, "--init missing is neither a run"),
        ({"init": "missing", "params": "1M"}, "--params has no effect"),
        ({"space": "fine-tune"}, "needs --init"),
        ({"settings": {"model.width": 32}, "family": "board"}, "the solver chooses it"),
        ({"settings": {"loss.mates": 2}, "family": "transformer"}, "only the board family"),
        ({"workers_per_gpu": 1000}, "at most 32"),
        ({"time": "1000d"}, "--time in seconds must be at most"),
        ({"max_params": "1e15"}, "max_params must be at most"),
    ],
)
def test_ineffective_or_oversized_arguments_are_refused(tmp_path, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        sweep(out=tmp_path / "entry", **arguments)
    assert not list(tmp_path.iterdir())
