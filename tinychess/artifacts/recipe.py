"""A recipe: every setting that decides a run's result, apart from its data. Field names are TOML keys."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Literal

from tinychess.artifacts.limits import require_within_limits
from tinychess.games.settings import STYLES, DataSettings
from tinychess.models.base import CHALLENGE_CAP
from tinychess.models.registry import (
    DEFAULT_FAMILY_NAME,
    FAMILY_SECTIONS,
    Family,
    count_parameters,
    find_other_family_keys,
    get_family,
    list_setting_keys,
    parse_family_sections,
    require_compatible_tokenizer,
)
from tinychess.models.settings import TrainingSettings, require_non_negative
from tinychess.utils.config import (
    apply_overrides,
    build_settings,
    flatten_table,
    iterate_leaves,
    parse_seconds,
    require,
)
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import to_json_object

# The value that a stored recipe had for a key that it lacks: the behaviour of the release that wrote it.
# A key that is not listed takes its dataclass default. So when you add a key to a recipe, either make its default the
# previous behaviour, or list that behaviour here; and list it here before you ever change that default.
LEGACY_VALUES: JsonObject = {
    # Release 0.1.0 stored only the styles that were named, and used no others.
    **{f"data.styles.{name}": 0.0 for name in STYLES},
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The `[schedule]` table. The learning rate warms up, holds, and anneals to 0 over the last `anneal_fraction`."""

    warmup_steps: int = 30  # warm-up ends here or at `warmup_fraction`, whichever is first; 0 turns either off
    warmup_fraction: float = 0.1
    anneal_fraction: float = 0.6
    anneal: Literal["linear", "cosine", "sqrt"] = "linear"
    validations: int = 5  # evenly spaced; the last is at the end
    validation_games: int = 192
    scored_positions: int = 500  # per suite, for the legality scores at each validation; 0 omits them

    def __post_init__(self) -> None:
        require_non_negative("schedule", self)
        for name, fraction in (("warmup_fraction", self.warmup_fraction), ("anneal_fraction", self.anneal_fraction)):
            require(fraction <= 1, f"schedule.{name} cannot exceed 1, but is {fraction}.")
        require(
            self.validations and self.validation_games,
            "schedule.validations and schedule.validation_games must be at least 1.",
        )


@dataclass(frozen=True, kw_only=True)
class Stop:
    """The `[stop]` table. A run ends at the first limit that it reaches, and its schedule is fitted to that limit."""

    seconds: float | None = None
    steps: int | None = None
    epochs: float | None = None
    tokens: int | None = None  # trained tokens, without padding
    flops: float | None = None  # training FLOPs, as metrics.csv counts them

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require(value is None or value > 0, f"The number of {name} must be above 0, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainingSettings):
    """Build one with `parse_recipe`, which gives `model`, `batch`, `loss` and `optimizer` the family's classes."""

    description: str = ""
    trained_on: str = ""  # the data of the published system that a preset reproduces
    max_params: int = CHALLENGE_CAP  # 0 is no cap
    seed: int = 0
    partial_init: bool = False  # take the weights that fit from an `init` with other tokens, heads or depth
    schedule: Schedule = field(default_factory=Schedule)
    stop: Stop = field(default_factory=Stop)

    def __post_init__(self) -> None:
        require_compatible_tokenizer(self.family, self.tokenizer.name)
        self.family.validate_settings(self)
        require(self.tokenizer.setups or not self.data.setups, "data.setups needs tokenizer.setups = true.")
        require(
            self.family.supports_both_squares or not self.tokenizer.both_squares,
            f"The {self.family.name} family does not support tokenizer.both_squares. Remove the setting.",
        )
        require(0 <= self.seed < 2**32, f"The seed must be from 0 to {2**32 - 1:,}, not {self.seed}.")
        require(self.max_params >= 0, f"max_params must be 0 (no cap) or more, not {self.max_params}.")

    @property
    def family(self) -> Family:
        return get_family(self.model.family)

    @cached_property
    def parameter_count(self) -> int:
        return count_parameters(self.model, self.tokenizer)

    @property
    def entry_obstacle(self) -> str | None:
        """Why the arena cannot use the model, or None if it can."""
        return self.family.find_entry_obstacle(self.model, self.tokenizer)

    @property
    def is_enterable(self) -> bool:
        """Whether `package` accepts the model. A run with no cap is not meant for the arena, so it is accepted."""
        return not self.entry_obstacle or not self.max_params

    @property
    def inference_files(self) -> dict[str, str]:
        """The `custom_files` that a trained model needs."""
        code_hashes = {"model.py": self.model.code, "tokenizer.py": self.tokenizer.code}
        return {file_name: code_hash for file_name, code_hash in code_hashes.items() if code_hash}

    @property
    def custom_files(self) -> dict[str, str]:
        """The hash of each main file of custom code, which covers the files that it uses, by its name in a run."""
        return self.inference_files | ({"training.py": self.training.code} if self.training.code else {})

    def to_table(self) -> JsonObject:
        return to_json_object(self)


def _build_recipe(table: Mapping[str, JsonValue]) -> Recipe:
    nested_table = apply_overrides(table, {})
    stop = nested_table.get("stop")
    if isinstance(stop, dict) and "time" in stop:
        require("seconds" not in stop, "stop.time and stop.seconds are one setting. Give only one of them.")
        stop["seconds"] = parse_seconds(stop.pop("time"))
    tokenizer = nested_table.get("tokenizer")
    if isinstance(tokenizer, dict) and tokenizer.get("name") == "san":
        tokenizer.setdefault("both_squares", _get_table_family(nested_table).supports_both_squares)
    return build_settings(Recipe, {**nested_table, **parse_family_sections(nested_table)})


def _add_default_styles(table: Mapping[str, JsonValue]) -> Mapping[str, JsonValue]:
    defaults = {f"data.styles.{name}": weight for name, weight in DataSettings().styles.items()}
    # The order of the styles decides which games a seed draws, so a complete table keeps its own order.
    return table if defaults.keys() <= flatten_table(table).keys() else apply_overrides(defaults, table)


def parse_recipe(table: Mapping[str, JsonValue]) -> Recipe:
    """Parse a preset's tables. A missing key takes its current default, and every size is checked against its limit."""
    recipe = _build_recipe(_add_default_styles(table))
    require_within_limits(flatten_table(recipe.to_table()), recipe.family)
    return recipe


def _get_table_family(table: Mapping[str, JsonValue]) -> Family:
    return get_family(flatten_table(table).get("model.family", DEFAULT_FAMILY_NAME))


def drop_other_family_keys(stored_table: Mapping[str, JsonValue]) -> JsonObject:
    """Migrate a recipe of format version 1, whose [batch], [loss] and [optimizer] held the keys of every family."""
    dropped_keys = find_other_family_keys(_get_table_family(stored_table))
    return apply_overrides({}, {key: value for key, value in iterate_leaves(stored_table) if key not in dropped_keys})


def add_legacy_values(stored_table: Mapping[str, JsonValue]) -> JsonObject:
    """Return `stored_table` with the `LEGACY_VALUES` that it lacks, apart from those of other families."""
    stored_values = flatten_table(stored_table)
    family_keys = set(list_setting_keys(_get_table_family(stored_table)))
    missing_values = {
        key: value
        for key, value in LEGACY_VALUES.items()
        if key not in stored_values and (key in family_keys or key.partition(".")[0] not in FAMILY_SECTIONS)
    }
    return apply_overrides(stored_table, missing_values)


def parse_stored_recipe(stored_table: Mapping[str, JsonValue]) -> Recipe:
    """Parse the recipe of a run, a trial or an entry. A missing key takes its value from `LEGACY_VALUES`."""
    return _build_recipe(add_legacy_values(stored_table))


def get_missing_values(stored_table: Mapping[str, JsonValue]) -> JsonObject:
    """Return the dotted keys that were added after `stored_table` was written, with the values that it implies."""
    stored_values = flatten_table(stored_table)
    all_values = flatten_table(parse_stored_recipe(stored_table).to_table())
    return {key: value for key, value in all_values.items() if key not in stored_values}


def apply_recipe_changes(table: Mapping[str, JsonValue], changes: Mapping[str, JsonValue]) -> JsonObject:
    """Return a recipe's tables with `changes`. Any key of [stop] in `changes` replaces that whole table."""
    if apply_overrides({}, changes).get("stop"):
        table = {key: value for key, value in table.items() if key != "stop"}
    return apply_overrides(table, changes)
