"""Groups runs that differ only in their seeds, and finds the settings in which the groups differ."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from tinychess.artifacts.ancestry import read_ancestors
from tinychess.artifacts.recipe import parse_stored_recipe
from tinychess.artifacts.records import DataRecord, Stage
from tinychess.comparison.discovery import FinishedRun
from tinychess.comparison.limits import MAX_GROUPS
from tinychess.utils.config import flatten_table, require_at_most
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object

# Apart from `seed`, these do not change the weights. `init` is a path, which the ancestors' own settings replace.
_IGNORED_KEYS = ("seed", "description", "trained_on", "max_params", "init")
_PARENT_PREFIX = "init."


@dataclass(frozen=True, eq=False, kw_only=True)
class RunGroup:
    label: str  # a letter
    runs: list[FinishedRun]  # each with its own seed
    settings: JsonObject  # by dotted key; a parent's keys start with `init.`
    parent_name: str | None
    has_shared_parent: bool  # its runs all started from the same weights

    @property
    def name(self) -> str:
        first_directory = self.runs[0].directory
        parent_directories = {run.directory.parent for run in self.runs}
        if len(self.runs) == 1:
            return str(first_directory)
        if len(parent_directories) == 1 and all(run.directory.name.startswith("seed-") for run in self.runs):
            return str(first_directory.parent / "seed-*")
        return f"{first_directory} and {len(self.runs) - 1} more"


@dataclass(frozen=True, eq=False, kw_only=True)
class _RunIdentity:
    run: FinishedRun
    settings: JsonObject
    ancestors: list[Stage]

    @property
    def ancestor_checkpoints(self) -> JsonObject:
        """The seed and step of each ancestor, which distinguish the weights that one recipe has produced."""
        values: JsonObject = {}
        for depth, stage in enumerate(reversed(self.ancestors), 1):
            values[f"{_PARENT_PREFIX * depth}seed"] = (stage.recipe or {}).get("seed")
            values[f"{_PARENT_PREFIX * depth}step"] = stage.totals.step if stage.totals else None
        return values


def get_seed(run: FinishedRun) -> int:
    return run.record.parse_recipe().seed


def _list_stage_settings(stored_recipe: JsonObject, data: DataRecord | None) -> JsonObject:
    # Parsing gives a run of an earlier release the keys that were added since.
    recipe_values = flatten_table(parse_stored_recipe(stored_recipe).to_table())
    settings = {key: value for key, value in recipe_values.items() if key not in _IGNORED_KEYS}
    settings["--data"] = f"{data.games:,} games, {data.fingerprint[:12]}" if data else None
    if data and data.labels:
        settings |= flatten_table(to_json_object(data.labels), "labels.")
    return settings


def _identify_run(run: FinishedRun) -> _RunIdentity:
    settings = _list_stage_settings(run.record.recipe, run.record.data)
    ancestors = read_ancestors(run.directory)
    for depth, stage in enumerate(reversed(ancestors), 1):
        stage_settings = _list_stage_settings(stage.recipe, stage.data) if stage.recipe else {"name": stage.name}
        settings |= flatten_table(stage_settings, _PARENT_PREFIX * depth)
    return _RunIdentity(run=run, settings=settings, ancestors=ancestors)


def _serialize_settings(settings: JsonObject) -> str:
    return json.dumps(settings, sort_keys=True)


def _remove_repeated_seeds(identities: list[_RunIdentity]) -> tuple[list[_RunIdentity], list[str]]:
    first_by_key: dict[tuple[str, int], _RunIdentity] = {}
    notes = []
    for identity in identities:
        key = (_serialize_settings(identity.settings | identity.ancestor_checkpoints), get_seed(identity.run))
        first = first_by_key.setdefault(key, identity)
        if first is not identity:
            notes.append(f"Left out {identity.run.directory}, which has the recipe and seed of {first.run.directory}.")
    return list(first_by_key.values()), notes


def _has_independent_stages(identities: list[_RunIdentity]) -> bool:
    """Whether no two of these runs of one recipe share a seed, in their own training or in an ancestor's."""
    seeds_by_run = [
        [get_seed(identity.run), *((stage.recipe or {}).get("seed") for stage in identity.ancestors)]
        for identity in identities
    ]
    return all(len(set(stage_seeds)) == len(identities) for stage_seeds in zip(*seeds_by_run, strict=True))


def _partition_runs(identities: list[_RunIdentity]) -> list[tuple[JsonObject, list[_RunIdentity], bool]]:
    """Return each group's settings and members, and whether the members share their starting weights."""
    by_recipe: dict[str, list[_RunIdentity]] = defaultdict(list)
    for identity in identities:
        by_recipe[_serialize_settings(identity.settings)].append(identity)
    partitions = []
    for members in by_recipe.values():
        if len(members) > 1 and _has_independent_stages(members):
            partitions.append((members[0].settings, members, False))
            continue
        # The children of one parent are correlated, so they are not pooled with those of another.
        by_parent: dict[str, list[_RunIdentity]] = defaultdict(list)
        for identity in members:
            by_parent[_serialize_settings(identity.ancestor_checkpoints)].append(identity)
        for children in by_parent.values():
            partitions.append((children[0].settings | children[0].ancestor_checkpoints, children, len(children) > 1))
    return partitions


def group_runs(finished_runs: Sequence[FinishedRun]) -> tuple[list[RunGroup], list[str]]:
    """Return the groups in order of first appearance, and a note for each run that repeats another's seed."""
    identities, notes = _remove_repeated_seeds([_identify_run(run) for run in finished_runs])
    partitions = _partition_runs(identities)
    require_at_most("The number of different recipes", len(partitions), MAX_GROUPS)
    groups = [
        RunGroup(
            label=label,
            runs=[member.run for member in members],
            settings=settings,
            parent_name=members[0].ancestors[-1].name if members[0].ancestors else None,
            has_shared_parent=has_shared_parent,
        )
        for label, (settings, members, has_shared_parent) in zip(ascii_uppercase, partitions, strict=False)
    ]
    return groups, notes


def find_differing_settings(groups: Sequence[RunGroup]) -> dict[str, JsonObject]:
    """Return each setting that differs, with its value by group label. A group that lacks the setting has None."""
    differences: dict[str, JsonObject] = {}
    child_groups = [group for group in groups if group.parent_name]
    for key in dict.fromkeys(key for group in groups for key in group.settings):
        # A group with no parent lacks every key of one, which the single row `init` shows.
        compared_groups = child_groups if key.startswith(_PARENT_PREFIX) else groups
        if any(group.settings.get(key) != compared_groups[0].settings.get(key) for group in compared_groups):
            differences[key] = {group.label: group.settings.get(key) for group in groups}
    if 0 < len(child_groups) < len(groups) or any(key.startswith(_PARENT_PREFIX) for key in differences):
        differences["init"] = {group.label: group.parent_name for group in groups}
    return dict(sorted(differences.items()))


def list_confounders(groups: Sequence[RunGroup]) -> list[str]:
    """Return a note for each influence on the results that neither the settings nor the intervals show."""
    records = [run.record for group in groups for run in group.runs]
    machines = [record.machine for record in records]
    notes = [
        f"The runs of {group.label} all start from {group.parent_name}, so the intervals omit that model's seed."
        for group in groups
        if group.has_shared_parent
    ]
    san_labels = [group.label for group in groups if group.runs[0].record.parse_recipe().tokenizer.notation == "san"]
    if san_labels:
        notes.append(f"The runs of {', '.join(san_labels)} are scored in SAN, and not on the arena's prompts.")
    if len({record.code for record in records}) > 1:
        notes.append("The runs were trained with different tinychess source code or torch versions.")
    if len({machine.precision for machine in machines}) > 1:
        notes.append("The runs were trained at different precisions.")
    if any(record.stop_reason == "time" for record in records):
        notes.append("Some runs stopped at a time limit, so their results depend on the machine and on its load.")
    return notes
