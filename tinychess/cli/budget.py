"""`tinychess budget`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, print_table

if TYPE_CHECKING:
    from tinychess.api.budget import BudgetRow

_COLUMNS = ["family", "tokenizer", "layers", "width", "heads", "feed_forward", "params", "embeddings", "MFLOP/move"]


def _format_row(row: "BudgetRow") -> list[str]:
    sizes = row["layers"], row["width"], row["heads"], row["feed_forward"], row["params"]
    return [
        row["family"],
        row["tokenizer"],
        *(f"{size:,}" for size in sizes),
        f"{row['embedding_share']:.1%}",
        f"{row['flops_per_move'] / 1e6:,.1f}",
    ]


def budget(
    like: Annotated[str | None, Argument(help="A directory from `tinychess new`, or a preset, to fit instead.")] = None,
    max_params: Annotated[str, Option(help="The cap: 1e6, 1M or 1_000_000.")] = "1M",
    tokenizer: Annotated[str | None, Option(help="square-pair, piece-square, uci or san.")] = None,
    family: Annotated[str | None, Option(help="A model family, such as board or transformer.")] = None,
    context: Annotated[int | None, Option(help="A transformer's context, in tokens.")] = None,
    preset: Annotated[str | None, Option(help="Count this preset's model instead.")] = None,
    settings: options.Settings = None,
    trust_remote_code: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """List depths and widths that use 98-100% of a cap on parameters."""
    from tinychess.api import budget as api
    from tinychess.utils.config import parse_settings

    rows = api.budget(
        max_params,
        like=like,
        tokenizer=tokenizer,
        family=family,
        context=context,
        preset=preset,
        settings=parse_settings(settings or []),
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        print_json(rows)
    else:
        print_table(_COLUMNS, map(_format_row, rows), text_column_count=2)
