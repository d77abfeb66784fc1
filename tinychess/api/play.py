"""Loading a model to play: in Python, and as a UCI engine."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.artifacts.entries import describe_error, read_entry_json
from tinychess.errors import EntryError, TinychessError
from tinychess.play.sampling import SamplingSettings
from tinychess.play.uci_options import ModelFeatures
from tinychess.tokenizers.vocabulary import CONDITION_TOKENS
from tinychess.utils.config import flatten_table, require
from tinychess.utils.files import is_hub_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tinychess.play.player import Player

_WARM_UP_NODE_COUNT = 8


def require_model(name: str | Path) -> None:
    """Validate a model's name as far as is possible without importing torch."""
    if not is_hub_name(str(name)):
        directory = Path(name).expanduser()
        require(directory.is_dir(), f"{name} is not a directory, nor a Hub name such as LLM-course/chess-user-name.")
        has_model = (directory / "run.json").is_file() or (directory / "config.json").is_file()
        require(has_model, f"{name} is neither a run nor an entry: it has no run.json or config.json.")


def load_model_and_tokenizer(
    name: str | Path, trust_remote_code: bool = False
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """`name` is a run's directory, an entry's directory or a Hub name."""
    require_model(name)

    from tinychess.artifacts.external import load_external_model
    from tinychess.artifacts.loading import load_known_model, resolve_model_directory

    try:
        directory = resolve_model_directory(str(name))
        known_model = load_known_model(str(name), directory, trust_remote_code)
        return known_model or load_external_model(directory, trust_remote_code)
    except Exception as error:  # external code and damaged files can raise any type
        raise EntryError(f"{name}: {describe_error(error)}") from None


def _load_onto_device(
    name: str | Path, device: str, trust_remote_code: bool
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    model, tokenizer = load_model_and_tokenizer(name, trust_remote_code)

    from tinychess.training.devices import select_device

    return model.to(select_device(device)), tokenizer


def load(
    model: str | Path, *, device: str = "cpu", seed: int | None = None, trust_remote_code: bool = False
) -> "Player":
    """A player from a run, an entry's directory or a Hub name. `seed` determines its sampled moves.

    Python code that tinychess does not ship is run only with `trust_remote_code`, and then in this process.
    """
    loaded_model, tokenizer = _load_onto_device(model, device, trust_remote_code)

    from tinychess.play.player import Player

    return Player(loaded_model, tokenizer, name=str(model), seed=seed)


def _load_without_compiling(
    name: str, rating: int | None, *, device: str = "cpu", seed: int | None = None, trust_remote_code: bool = False
) -> "Player":
    """A player that uses the numba kernels only if they are cached, because compilation exceeds a GUI's timeout."""
    model, tokenizer = _load_onto_device(name, device, trust_remote_code)

    from tinychess.play.player import Player
    from tinychess.utils.jit_cache import CacheMiss, forbid_compilation

    def create_player(use_kernels: bool) -> Player:
        player = Player(model, tokenizer, name=name, seed=seed, use_kernels=use_kernels)
        # These calls load everything that a move needs, before the clock starts.
        player.probabilities(["e2e4"], rating=rating)
        if player.capabilities.value:
            player.move(["e2e4", "e7e5"], nodes=_WARM_UP_NODE_COUNT)
        return player

    try:
        with forbid_compilation():
            return create_player(use_kernels=True)
    except CacheMiss:
        return create_player(use_kernels=False)


def _read_model_features(name: str) -> ModelFeatures:
    """From a local model's JSON files, without torch. A damaged file is reported when the model loads."""
    directory = Path(name).expanduser()
    try:
        if (directory / "config.json").is_file():
            has_ratings = CONDITION_TOKENS[0] in read_entry_json(directory, "vocab.json")
            return ModelFeatures(has_ratings, bool(read_entry_json(directory, "config.json").get("value_head")))
        values = flatten_table(read_entry_json(directory, "run.json"))
    except (OSError, TinychessError):
        return ModelFeatures()
    has_ratings = bool(values.get("recipe.tokenizer.ratings") or values.get("recipe.tokenizer.code"))
    return ModelFeatures(has_ratings, bool(values.get("recipe.model.value_head")))


def serve_uci(
    model: str,
    commands: Iterable[str],
    send_line: Callable[[str], None],
    settings: SamplingSettings,
    *,
    device: str = "cpu",
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Handle a GUI's commands until `quit`. The model is loaded at the first `isready` or `go`."""
    from tinychess.play.uci import UciServer

    require_model(model)
    load_player = partial(
        _load_without_compiling, model, settings.rating, device=device, seed=seed, trust_remote_code=trust_remote_code
    )
    server = UciServer(Path(model).resolve().name, load_player, send_line, settings, _read_model_features(model))
    server.serve_commands(commands)
