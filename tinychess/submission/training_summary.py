"""The model card's account of the training, as a function of the model's stages."""

from tinychess.artifacts.recipe import Recipe, parse_stored_recipe
from tinychess.artifacts.records import DataRecord, MachineRecord, Stage, StageTotals


def format_code(text: str) -> str:
    """Format a name from the user's files as a Markdown code span, which can only be read as text."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _describe_teachers(recipe: Recipe, data: DataRecord | None) -> list[str]:
    """Return a sentence for each source of labels that says which moves are good, other than human games."""
    sentences = list(recipe.family.describe_teachers(recipe))
    labels = data.labels if data else None
    share = f"{recipe.data.labelled:.0%} of each batch"
    if labels and labels.games:
        sentences.append(
            f"The engine {format_code(labels.engine)}, absent at inference, labelled {labels.positions:,} "
            f"positions with its best move at depth {labels.depth} and the scores of its best moves at depth 1. "
            f"They come from {labels.games:,} of those games, which it played on where one side was winning, and "
            f"made {share}."
        )
    if labels and labels.continuations:
        sentences += [
            f"The engine {format_code(labels.engine)} labelled {continuation.positions:,} positions at depth "
            f"{labels.depth} in {continuation.games:,} games that the player {format_code(continuation.player)} "
            f"continued from their openings. Labelled games made {share}."
            for continuation in labels.continuations
        ]
    if labels and (evaluations := labels.evaluations):
        sentences.append(
            f"The engine evaluations in the comments of {evaluations.games:,} of those games labelled "
            f"{evaluations.positions:,} positions with the played move and its score. Labelled games made {share}."
        )
    return sentences


def _describe_games(recipe: Recipe, data: DataRecord | None) -> str:
    if not data:
        return "All its games were played by random movers."
    sources = ", ".join(map(format_code, data.sources))
    generated_share = 1 - recipe.data.human - recipe.data.labelled
    generated_clause = f"; random movers played {generated_share:.0%}" if generated_share > 0 else ""
    player = recipe.data.filters.player
    return (
        f"Real games: {data.games:,} from {sources}, which made {recipe.data.human:.0%} of each batch"
        f"{generated_clause}." + (f" It imitated only the moves of {format_code(player)}." if player else "")
    )


def _describe_methods(recipe: Recipe, has_data: bool) -> list[str]:
    family = recipe.family
    sentences = []
    if family.uses_legal_move_labels(recipe, has_data):
        sentences.append(
            "The rules supplied training labels, and are absent at inference: a move generator gave the whole set of "
            "legal moves in each position."
        )
    if recipe.loss.probe:
        sentences.append(
            "A probe, which is not part of the entry, was trained with it to read the piece on each square from its "
            f"{family.probe_input_name}."
        )
    sentences += family.describe_training_methods(recipe)
    if recipe.training.code:
        sentences.append("Its author's own training code, absent at inference, added losses, metrics or an optimizer.")
    return sentences


def _describe_machine(machine: MachineRecord) -> str:
    if machine.device == "cpu":
        core_count = machine.threads * machine.processes
        return f"{core_count} CPU cores" if core_count > 1 else "1 CPU core"
    if machine.processes > 1:
        return f"{machine.processes} {machine.device.partition(':')[0]} devices"
    return machine.device_name or machine.device


def _describe_totals(stage_totals: list[StageTotals]) -> str:
    step_count = sum(totals.step for totals in stage_totals)
    position_count = sum(totals.moves for totals in stage_totals)
    minutes = sum(totals.seconds for totals in stage_totals) / 60
    return f"{step_count:,} steps over {position_count:,} positions, in {minutes:.1f} minutes"


def _describe_stage(stage: Stage) -> list[str]:
    if stage.recipe is None or stage.totals is None or stage.machine is None:
        return [
            f"It started from the weights of {format_code(stage.name)}. There is no record of their data, teachers "
            "or training time, so this card does not count them."
        ]
    recipe = parse_stored_recipe(stage.recipe)
    return [
        *([] if recipe.init else ["It started from random weights."]),
        _describe_games(recipe, stage.data),
        *_describe_methods(recipe, has_data=stage.data is not None),
        *_describe_teachers(recipe, stage.data),
        f"It took {_describe_totals([stage.totals])} on {_describe_machine(stage.machine)}.",
    ]


def _summarize_stages(stages: list[Stage]) -> list[str]:
    recorded_stages = [(parse_stored_recipe(stage.recipe), stage.data) for stage in stages if stage.recipe]
    is_fully_recorded = len(recorded_stages) == len(stages)
    has_teacher = any(_describe_teachers(recipe, data) for recipe, data in recorded_stages)
    scope = "" if is_fully_recorded else " in the recorded stages"
    has_training_code = any(recipe.training.code for recipe, _ in recorded_stages)
    if has_training_code:
        scope += ", unless its author's training code did"
    sentences = [f"No {'other engine or' if has_teacher else 'engine or other'} model gave it labels{scope}."]
    if is_fully_recorded and not has_training_code and not any(stage.data for stage in stages):
        conclusion = "nothing from people's play" if has_teacher else "which moves are legal, not which are good"
        sentences.append(f"It saw no real games, so it has learned {conclusion}.")
    if len(recorded_stages) > 1:
        totals = _describe_totals([stage.totals for stage in stages if stage.totals])
        sentences.append(f"In all, its {len(recorded_stages)} recorded stages took {totals}.")
    return sentences


def _format_list(sentences: list[str]) -> str:
    return "\n".join(f"- {sentence}" for sentence in sentences)


def describe_training(stages: list[Stage]) -> str:
    """Return Markdown that accounts for the data, the teachers and the time of every stage, oldest first."""
    if len(stages) == 1:
        return _format_list(_describe_stage(stages[0]) + _summarize_stages(stages))
    paragraphs = [f"It was trained in {len(stages)} stages, each from the weights of the one before."]
    for stage_number, stage in enumerate(stages, 1):
        paragraphs += [f"### Stage {stage_number}: {format_code(stage.name)}", _format_list(_describe_stage(stage))]
    return "\n\n".join([*paragraphs, "### All stages", _format_list(_summarize_stages(stages))])
