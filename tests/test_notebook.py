"""Executes every cell of the notebook, with a short TIME."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")


def test_notebook_produces_a_submittable_entry(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "entry.ipynb", 4)
    (parameter_cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameter_cell.source += f"\nSOURCE = {str(ROOT)!r}\nAUTHOR = 'ada'\nTIME = '15s'\nPOSITIONS = 50"
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    output_text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "legal at the first try" in output_text
    assert "LLM-course/chess-ada-first" in output_text
    assert json.loads((tmp_path / "submissions" / "first" / "tinychess.json").read_text())["params"] <= 1_000_000
