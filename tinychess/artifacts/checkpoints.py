"""Checkpoints: tensors and one JSON record in a safetensors file, so that loading runs no code."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tinychess.artifacts.records import CHECKPOINT_FORMAT, CheckpointRecord, serialize_checkpoint_record
from tinychess.artifacts.runs import require_digest, verify_indexed_file
from tinychess.errors import FormatError
from tinychess.utils.files import atomic_file


class Checkpoint(NamedTuple):
    sections: dict[str, dict[str, Tensor]]  # a tensor's key in the file is `section/name`
    record: CheckpointRecord


def _compute_digest(record_text: str, named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash a checkpoint's content. The hash is stored in the same file, so that the two are replaced atomically."""
    digest = hashlib.sha256(record_text.encode())
    for name, tensor in named_tensors:
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_checkpoint(path: Path, sections: Mapping[str, Mapping[str, Tensor]], record: CheckpointRecord) -> None:
    # The model's tensors are copied, because safetensors refuses tied weights that share memory.
    tensors = {
        f"{section_name}/{name}": tensor.detach().to("cpu", copy=section_name == "model").contiguous()
        for section_name, section in sections.items()
        for name, tensor in section.items()
    }
    record_text = json.dumps(serialize_checkpoint_record(record))
    digest = _compute_digest(record_text, ((key, tensors[key]) for key in sorted(tensors)))
    with atomic_file(path) as temporary_path:
        try:
            save_file(tensors, temporary_path, {"tinychess": record_text, "sha256": digest})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from None


def load_checkpoint(path: Path, *section_names: str) -> Checkpoint:
    """Load the tensors of the named sections, and the record. The whole file is verified against its hash."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            record = CHECKPOINT_FORMAT.parse_text(metadata.get("tinychess", "{}"), path)
            keys = file.keys()
            if "sha256" in metadata:
                named_tensors = ((key, file.get_tensor(key)) for key in sorted(keys))
                require_digest(path, _compute_digest(metadata["tinychess"], named_tensors), metadata["sha256"])
            else:  # written by release 0.1.0
                verify_indexed_file(path)
            sections: dict[str, dict[str, Tensor]] = {section_name: {} for section_name in section_names}
            for key in keys:
                section_name, name = key.split("/", 1)
                if section_name in sections:
                    sections[section_name][name] = file.get_tensor(key).clone()
    except SafetensorError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    return Checkpoint(sections, record)
