"""The README's example, and the links of the manual."""

import re
from pathlib import Path

import chess

ROOT = Path(__file__).parents[1]


def test_readme_example_prints_a_legal_move(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(example, {})
    board = chess.Board()
    for move in ("e2e4", "e7e5", capsys.readouterr().out.strip()):
        board.push_uci(move)
    assert board.ply() == 3
