"""Exporting a model as an ONNX file that takes any number of games of any length."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import numpy as np
import onnxruntime
import torch
from onnxscript import FLOAT, opset18
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.arena.protocol import format_prompt
from tinychess.artifacts.entries import describe_error
from tinychess.errors import EntryError
from tinychess.games.generated import generate_games
from tinychess.inference.move_decoder import get_notation
from tinychess.models.registry import find_model_family
from tinychess.utils.files import atomic_directory_update, atomic_file, require_replaceable

_MAX_SINGLE_FILE_BYTES = 1_900_000_000  # protobuf's limit is 2 GiB
_VERIFIED_BATCHES = ([0], [1], [31, 8, 20], [400])  # the number of plies in each game
_TOLERANCE = 1e-3  # relative to the logit, or absolute if the logit is under 1


class ExportResult(TypedDict):
    files: list[str]
    bytes: int
    difference: float  # the largest, between onnxruntime's logits and torch's


class _LogitsModule(torch.nn.Module):
    """Maps left-padded `input_ids` to logits."""

    def __init__(self, model: PreTrainedModel, pad_id: int) -> None:
        super().__init__()
        self.model = model
        self.pad_id = pad_id

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=(input_ids != self.pad_id).long()).logits


def _get_pad_id(tokenizer: PreTrainedTokenizerBase) -> int:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def _build_sample_batch(tokenizer: PreTrainedTokenizerBase, ply_counts: list[int]) -> Tensor:
    games = generate_games(0, 0, len(ply_counts), split="test", max_plies=np.array(ply_counts))
    histories = [games.spelled(game_index, get_notation(tokenizer)) for game_index in range(len(games))]
    rows = [tokenizer(format_prompt(tokenizer.bos_token, history), verbose=False)["input_ids"] for history in histories]
    max_length = max(map(len, rows))
    return torch.tensor([[_get_pad_id(tokenizer)] * (max_length - len(row)) + row for row in rows])


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter warns about its own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _translate_log_sigmoid(x: FLOAT) -> FLOAT:
    """The exporter's own translation is log(sigmoid(x)), which underflows to -inf for a very negative logit."""
    return opset18.Neg(opset18.Softplus(opset18.Neg(x)))


def _write_onnx(module: _LogitsModule, tokenizer: PreTrainedTokenizerBase, path: Path, has_external_data: bool) -> None:
    program = torch.onnx.export(
        module,
        (_build_sample_batch(tokenizer, [2, 1]),),
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=({0: "games", 1: "tokens"},),
        custom_translation_table={torch.ops.aten.log_sigmoid.default: _translate_log_sigmoid},
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold local paths
    program.model.metadata_props.update(vocab=json.dumps(tokenizer.get_vocab()), pad_id=str(module.pad_id))
    program.save(path, external_data=has_external_data)


def _measure_max_difference(module: _LogitsModule, tokenizer: PreTrainedTokenizerBase, source: Path | bytes) -> float:
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    session_options.log_severity_level = 4  # fatal errors only
    session = onnxruntime.InferenceSession(source, session_options, ["CPUExecutionProvider"])
    differences = []
    for ply_counts in _VERIFIED_BATCHES:
        input_ids = _build_sample_batch(tokenizer, ply_counts)
        actual = session.run(None, {"input_ids": input_ids.numpy()})[0]
        expected = module(input_ids).numpy()
        differences.append((np.abs(actual - expected) / np.maximum(1, np.abs(expected))).max())
    return float(np.max(differences))


@contextmanager
def _stage_files(paths: list[Path]) -> Iterator[Path]:
    """Yield a temporary path for `paths[0]`. A second file, written beside it, is replaced in the same swap."""
    if len(paths) == 1:
        with atomic_file(paths[0]) as temporary_path:
            yield temporary_path
    else:
        with atomic_directory_update(paths[0].parent, [path.name for path in paths]) as temporary_directory:
            yield temporary_directory / paths[0].name


def export_onnx(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, output_path: Path, *, force: bool = False
) -> ExportResult:
    """Write `output_path` only after onnxruntime has reproduced torch's logits from it."""
    family = find_model_family(model)
    if obstacle := family and family.find_export_obstacle(model):
        raise EntryError(f"The model cannot be exported: {obstacle}.")
    module = _LogitsModule(model.float().cpu(), _get_pad_id(tokenizer)).eval()
    has_external_data = sum(parameter.nbytes for parameter in module.parameters()) > _MAX_SINGLE_FILE_BYTES
    paths = [output_path]
    if has_external_data:
        paths.append(output_path.with_name(f"{output_path.name}.data"))
    for path in paths:
        require_replaceable(path, force=force)
    with _stage_files(paths) as temporary_path, _suppress_warnings(), torch.no_grad():
        try:
            _write_onnx(module, tokenizer, temporary_path, has_external_data)
            # onnxruntime accepts only UTF-8 paths, and needs a path only to find external data.
            source = temporary_path if has_external_data else temporary_path.read_bytes()
            difference = _measure_max_difference(module, tokenizer, source)
        except OSError:
            raise
        except Exception as error:  # a custom model can use any operation
            raise EntryError(f"The model cannot be exported: {describe_error(error.__cause__ or error)}") from None
        if not difference <= _TOLERANCE:
            raise EntryError(
                f"The exported model's logits differ from torch's by {difference:.2g}, over the tolerance of "
                f"{_TOLERANCE:g}. {output_path} was not written."
            )
    byte_count = sum(path.stat().st_size for path in paths)
    return {"files": list(map(str, paths)), "bytes": byte_count, "difference": difference}
