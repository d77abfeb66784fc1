"""ONNX files in onnxruntime, against the models' own logits."""

import json

import pytest
import torch
from eval_models import call_main, get_trained_model, write_builtin_entry

from tinychess.api.publish import export
from tinychess.errors import TinychessError
from tinychess.games.generated import generate_games

onnxruntime = pytest.importorskip("onnxruntime")


def build_long_game(ply_count):
    """Return random moves in the arena's notation. Several games are joined, since the models do not replay them."""
    games = generate_games(0, 0, 20, split="test", max_plies=200)
    moves = [move for index in range(len(games)) for move in games.spelled(index, "arena")]
    assert len(moves) >= ply_count
    return moves[:ply_count]


@pytest.mark.parametrize("name", ["board", "square-pair"])
def test_logits_match_at_any_length_within_a_move_and_in_a_padded_batch(name, tmp_path):
    model, tokenizer = get_trained_model(name)
    path = tmp_path / "out" / "model.onnx"
    force = name == "board"
    if force:  # replaces an existing file; the other case creates the directory
        path.parent.mkdir()
        path.write_text("old")
    result = export(write_builtin_entry(tmp_path / "entry", name), out=path, force=force)
    assert result["files"] == [str(path)] == list(map(str, path.parent.iterdir()))
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["vocab"]) == tokenizer.get_vocab()
    token_ids = tokenizer(" ".join(build_long_game(1000)))["input_ids"]
    rows = [token_ids[:length] for length in (1, 3, 4, 5, 99, 100, 101, len(token_ids))]
    batch = torch.tensor([[tokenizer.pad_token_id] * (len(token_ids) - len(row)) + row for row in rows])
    for row, padded_logits in zip(rows, session.run(None, {"input_ids": batch.numpy()})[0], strict=True):
        expected = model(input_ids=torch.tensor([row])).logits.detach().numpy()
        assert session.run(None, {"input_ids": [row]})[0] == pytest.approx(expected, abs=2e-4)
        assert padded_logits[-1] == pytest.approx(expected[0, -1], abs=2e-4)


def test_mismatching_export_keeps_existing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tinychess.submission.export._write_onnx", lambda module, tokenizer, path, _: path.write_text("new")
    )
    monkeypatch.setattr("tinychess.submission.export._measure_max_difference", lambda *_: 0.01)
    path = tmp_path / "out" / "model.onnx"
    path.parent.mkdir()
    path.write_text("old")
    with pytest.raises(TinychessError, match="differ from torch's"):
        export(write_builtin_entry(tmp_path / "entry"), out=path, force=True)
    assert [child.read_text() for child in path.parent.iterdir()] == ["old"]


def test_export_does_not_overwrite_without_force(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_builtin_entry(tmp_path / "entry")
    (tmp_path / "entry.onnx").write_text("old")
    status, _, error_output = call_main(monkeypatch, capsys, "export", "entry", "--onnx")
    assert status == 1
    assert "--force" in error_output
    assert (tmp_path / "entry.onnx").read_text() == "old"
    with pytest.raises(TinychessError, match=r"ends in \.onnx"):
        export(tmp_path / "entry", out=tmp_path / "entry" / "model.safetensors", force=True)
