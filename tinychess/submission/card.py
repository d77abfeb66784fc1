"""An entry's model card: its scores, its architecture, its training, and the commands that repeat the training."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import EntryRecord, Stage
from tinychess.evaluation.figures import parse_score
from tinychess.reports.tables import build_score_table
from tinychess.submission.custom_summary import summarize_custom_code
from tinychess.submission.reproduction import list_missing_training_files, list_training_commands
from tinychess.submission.training_summary import describe_training, format_code
from tinychess.utils.files import is_hub_name

CARD_FILE = "README.md"


def render_model_card(
    name: str,
    recipe: Recipe,
    record: EntryRecord,
    stages: list[Stage],
    author: str | None,
    description: str | None = None,
) -> str:
    """`description` replaces the recipe's, as the author's account of any custom code."""
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["code"] = format_code
    template = environment.from_string((files("tinychess.submission") / "card.md.jinja").read_text("utf-8"))
    is_fully_recorded = all(stage.recipe for stage in stages)
    return template.render(
        name=name,
        author=author,
        record=record,
        table=build_score_table(parse_score(record.score)),
        architecture=recipe.family.describe_architecture(recipe),
        custom=summarize_custom_code(recipe, description),
        family_name=recipe.model.family,
        missing_training_files=list_missing_training_files(stages),
        has_training_code=bool(recipe.training.code),
        tokenizer_name=recipe.tokenizer.name,
        is_scored_in_san=recipe.tokenizer.notation == "san",
        token_embedding=recipe.family.describe_token_embedding(recipe),
        training=describe_training(stages),
        is_fully_recorded=is_fully_recorded,
        recorded_stage_count=sum(1 for stage in stages if stage.recipe),
        # Only the first stage can lack a record. A Hub name for it is in the next stage's preset.
        needs_initial_weights=not is_fully_recorded and not is_hub_name(stages[0].name),
        uses_engine=any(stage.data and stage.data.labels for stage in stages),
        commands=list_training_commands(stages),
    )
