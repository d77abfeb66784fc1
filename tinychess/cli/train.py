"""`tinychess train`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.data import Player
from tinychess.cli.output import print_json

if TYPE_CHECKING:
    from tinychess.api.train import TrainResult


def _print_summary(result: "TrainResult") -> None:
    from tinychess.cli.progress import describe_scores

    print(
        f"{result['run']}: {result['params']:,} parameters, {result['step']:,} steps in {result['seconds']:.0f} s "
        f"at {result['moves_per_second']:,.0f} moves/s"
    )
    for label, row in (("before annealing", result.get("pre_anneal")), ("at the end", result["validation"])):
        if row:
            print(f"  {label}: {describe_scores(row)}")


def train(
    preset: Annotated[
        str, Argument(help="A preset's name, such as board or macher, or your own TOML file or directory.")
    ],
    data: options.Data = None,
    player: Player = None,
    time: Annotated[str | None, Option(help="How long the whole command may take: 90s, 20m, 1h30m.")] = None,
    steps: Annotated[int | None, Option(help="Stop after this many steps.")] = None,
    epochs: Annotated[float | None, Option(help="Stop after this many passes over --data.")] = None,
    out: Annotated[Path | None, Option(help="The run's directory. [default: runs/PRESET]")] = None,
    seed: Annotated[int | None, Option(help="The seed of the initial weights and of the order of games.")] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Train N runs with consecutive seeds, in OUT/seed-K. --time is for each.")
    ] = None,
    init: Annotated[str | None, Option(help="A run, an entry or a GPT-2 model whose weights to start from.")] = None,
    partial_init: Annotated[
        bool, Option("--partial-init", help="Take what fits from an --init with other tokens, heads or depth.")
    ] = False,
    max_params: options.Cap = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    compile: Annotated[bool, Option("--compile", help="Use torch.compile; a long run on CUDA does anyway.")] = False,
    branches: Annotated[
        str | None, Option(metavar="STEPS,...", help="Budgets in steps, each annealed from one shared trunk.")
    ] = None,
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Log to this Weights & Biases project.")] = None,
    as_json: options.Json = False,
) -> None:
    """Train one model. The same command resumes a run that was stopped."""
    from tinychess.api import train as api
    from tinychess.cli.progress import ProgressBar
    from tinychess.utils.config import parse_count, parse_settings

    with ProgressBar() as progress_bar:
        result = api.train(
            preset,
            out=out,
            data=data,
            player=player,
            time=time,
            steps=steps,
            epochs=epochs,
            seed=seed,
            seeds=seeds,
            init=init,
            partial_init=partial_init,
            max_params=max_params,
            settings=parse_settings(settings or []),
            device=device,
            precision=precision,
            compile=compile,
            branches=[parse_count(budget) for budget in branches.split(",")] if branches else (),
            wandb=wandb,
            on_reading=progress_bar.show_reading,
            on_run_start=lambda directory: progress_bar.print_note(f"{directory}:") if seeds else None,
            on_progress=progress_bar.show_step,
            on_validation=progress_bar.print_validation,
        )
    if result["machine"]["rank"]:  # under torchrun, only the main process prints
        return
    if as_json:
        print_json(result)
    else:
        for seed_result in result.get("seeds", [result]):
            for run_result in seed_result.get("branches", [seed_result]):
                _print_summary(run_result)
