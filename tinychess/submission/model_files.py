"""Writing the files that transformers needs to load a model and its tokenizer, on 4.57 and on 5.x.

The configs are written here, because each version's `save_pretrained` adds keys that the other version misreads.
"""

import inspect
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.artifacts.loading import SPECIAL_TOKEN_ID_KEYS
from tinychess.artifacts.runs import ENTRY_WEIGHTS
from tinychess.submission.custom_files import build_inference_files
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.utils import custom_code
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.source_files import MAIN_FILE, Sources

_MODEL_FILE_NAMES = {ENTRY_WEIGHTS, "config.json", "generation_config.json", "tokenizer_config.json", "model.py"}
_TOKENIZER_KEYS = ("scheme", "separator", "both_squares")


def list_model_file_names(tokenizer_name: object) -> set[str]:
    """Return the names that `write_model_files` writes for a recipe with this `tokenizer.name`."""
    return _MODEL_FILE_NAMES | (
        {"tokenizer.json"} if tokenizer_name == "pretrained" else {"tokenizer.py", "vocab.json"}
    )


def _write_json(path: Path, content: Mapping[str, JsonValue]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _list_final_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that end a move wherever they occur: a separator, a promotion, or a whole move."""
    if tokenizer.is_fast:  # its moves begin with their separator, so no token shows that one has ended
        return []
    move_encoder = get_move_encoder(tokenizer)
    if move_encoder.token_counts.max() == 1:  # moves that no piece can make must end the answer too
        return list(range(len(tokenizer)))
    output_table = move_encoder.output_table
    is_final = np.arange(output_table.shape[1]) == move_encoder.token_counts[:, None] - 1
    return np.setdiff1d(output_table[is_final], output_table[~is_final]).tolist()


def build_generation_settings(tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    """Make `generate` return one move: any later move would lack the pieces and marks that a prompt has.

    In transformers 4.57, `pipeline` replaces `max_new_tokens` with its own 256, so the stop tokens must end the move.
    """
    separator_ids = [token_id for token, token_id in tokenizer.get_vocab().items() if token.isspace()]
    stop_ids = sorted({*separator_ids, *_list_final_token_ids(tokenizer)} - {tokenizer.eos_token_id})
    return {
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": [tokenizer.eos_token_id, *stop_ids],
        "use_cache": False,
        "max_new_tokens": get_move_encoder(tokenizer).input_table.shape[1],
    }


def _build_config(model: PreTrainedModel, max_new_tokens: JsonValue) -> JsonObject:
    config = model.config
    config_class = type(config)
    argument_names = [
        name for name in inspect.signature(config_class.__init__).parameters if name not in ("self", "kwargs")
    ]
    return {
        "model_type": config.model_type,
        "architectures": [type(model).__name__],
        "auto_map": {
            "AutoConfig": f"model.{config_class.__name__}",
            "AutoModelForCausalLM": f"model.{type(model).__name__}",
        },
        **{name: getattr(config, name) for name in (*argument_names, *SPECIAL_TOKEN_ID_KEYS)},
        # Only this overrides the 256 tokens of 4.57's `pipeline`, for an answer that reaches no stop token.
        "task_specific_params": {"text-generation": {"max_new_tokens": max_new_tokens}},
    }


def _write_weights(model: PreTrainedModel, path: Path) -> None:
    # The tensors are copied, because safetensors refuses tied weights that share memory.
    weights = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
    try:
        save_file(weights, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"The weights could not be written: {error}") from None


def _write_tokenizer(tokenizer: PreTrainedTokenizerBase, directory: Path, context_length: int) -> None:
    settings: JsonObject = {"model_max_length": context_length}
    settings |= {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    if tokenizer.is_fast:  # a pretrained tokenizer, whose code is in transformers
        tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"))
        settings.pop("additional_special_tokens", None)
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "notation": tokenizer.notation,
            "padding_side": "left",
            "truncation_side": "left",
            "model_input_names": ["input_ids", "attention_mask"],
        }
    else:
        class_name = type(tokenizer).__name__
        settings["tokenizer_class"] = class_name
        settings["auto_map"] = {"AutoTokenizer": [f"tokenizer.{class_name}", None]}
        settings |= {key: value for key, value in tokenizer.init_kwargs.items() if key in _TOKENIZER_KEYS}
        _write_json(directory / "vocab.json", tokenizer.get_vocab())
    _write_json(directory / "tokenizer_config.json", settings)


def _read_class_sources(source_class: type) -> Sources:
    if code_hash := custom_code.find_code_hash(source_class):
        return custom_code.read_trusted_sources(code_hash)
    return {MAIN_FILE: Path(inspect.getfile(source_class)).read_bytes()}


def build_code_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return model.py, any tokenizer.py, and the files that they use, by name."""
    classes: dict[str, type] = {"model.py": type(model)}
    if not tokenizer.is_fast:
        classes["tokenizer.py"] = type(tokenizer)
    return build_inference_files({name: _read_class_sources(source_class) for name, source_class in classes.items()})


def write_model_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, directory: Path | str) -> None:
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    generation_settings = build_generation_settings(tokenizer)
    _write_json(directory / "config.json", _build_config(model, generation_settings["max_new_tokens"]))
    _write_weights(model, directory / ENTRY_WEIGHTS)
    # safetensors makes its file readable only by its owner.
    shutil.copymode(directory / "config.json", directory / ENTRY_WEIGHTS)
    _write_tokenizer(tokenizer, directory, model.config.n_ctx)
    for name, content in build_code_files(model, tokenizer).items():  # a user's vocab.json replaces the one above
        (directory / name).write_bytes(content)
    _write_json(directory / "generation_config.json", generation_settings)
