"""Options that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Data = Annotated[
    list[str] | None,
    Option(help="Real games: a corpus, file, directory or Hub data set. Repeatable. [default: generated games]"),
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the preset, such as model.width=64.")
]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Cap = Annotated[str | None, Option("--max-params", help="The cap on parameters, such as 1M, or `none`.")]
Author = Annotated[str | None, Option(help="Your Hugging Face user name, which the leaderboard reads from the card.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run external Python code. This is not a sandbox.")]
