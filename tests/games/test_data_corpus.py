"""Filters, duplicates, splits, appending, exporting and the `data` commands."""

import hashlib
import io
import json
import random
import signal
import subprocess
import sys

import chess.pgn
import numpy as np
import pytest
from corpus_support import format_uci_games, read_all_games
from typer.testing import CliRunner

from tinychess.api import data
from tinychess.cli import app
from tinychess.errors import ConfigError, DataError, FormatError
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import SPLITS, Games
from tinychess.games.manifest import CorpusIdentity, DatasetIdentity, FileIdentity
from tinychess.games.reading.inputs import ReadOptions
from tinychess.games.selection import DuplicateDetector
from tinychess.games.splits import assign_splits, compute_move_hashes
from tinychess.utils import config

pytestmark = pytest.mark.usefixtures("cache_directory")

TAGS_BY_MOVETEXT = {
    "a2a3": {"WhiteElo": 2100, "BlackElo": 2000, "TimeControl": "300+5", "Event": "Rated Rapid game", "Result": "1-0"}
    | {"Termination": "Normal", "UTCDate": "2019.12.31", "Site": "https://lichess.org/abcd1234"},
    "b2b3": {"WhiteElo": 2100, "BlackElo": 1999, "TimeControl": "479+0", "Event": "Casual game", "Result": "0-1"}
    | {"Termination": "Time forfeit", "Date": "2022.??.??", "BlackTitle": "BOT"},
    "c2c3": {"WhiteElo": 900, "BlackElo": 1000, "TimeControl": "60", "Event": "Hourly Arena", "WhiteRatingDiff": "+5"}
    | {"Termination": "Ann won by checkmate", "Date": "2020.01.01", "WhiteTitle": "GM", "Result": "1/2-1/2"},
    "d2d3 d7d6": {"TimeControl": "-", "Event": "Unrated game"},
    "e2e3 e7e6 d2d4": {},
}


def format_pgn(moves, tags):
    return "".join(f'[{name} "{value}"]\n' for name, value in {"Round": "?", **tags}.items()) + f"\n{moves}\n\n"


PGN = "".join(format_pgn(*game) for game in TAGS_BY_MOVETEXT.items())
PGN_WITH_CLOCKS = PGN + "1. e4 {[%clk 0:02:57.7]} e5 2. Nf3 {[%clk 1:00:00]} *\n\n"


@pytest.mark.parametrize(
    ("table", "expected_files", "reason"),
    [
        ({"min_rating": 2000}, "a", "rating"),
        ({"max_rating": 2000}, "c", "rating"),
        ({"min_duration_seconds": 480}, "a", "time_control"),
        ({"max_duration_seconds": 479}, "bc", "time_control"),
        ({"speeds": ["blitz", "correspondence"]}, "bd", "speed"),
        ({"speeds": ["bullet", "rapid"]}, "ac", "speed"),
        ({"rated": True}, "ac", "unrated"),
        ({"terminations": ["normal"]}, "ac", "termination"),
        ({"known_result": True}, "abc", "unknown_result"),
        ({"no_bots": True}, "acde", "bot"),
        ({"min_plies": 2, "max_plies": 2}, "d", "plies"),
        ({"exclude_months": ["2019-12", "2022"]}, "cde", "month"),
    ],
)
def test_filter_selects_the_same_games_from_a_file_and_from_its_corpus(import_games, table, expected_files, reason):
    filters = vars(config.build_settings(Filters, table))
    for imported in (import_games(PGN, **filters), import_games(import_games(PGN).corpus.path, **filters)):
        assert "".join(game[0] for game in imported.moves) == expected_files  # each game starts with another pawn
        assert imported.skipped == {reason: 5 - len(expected_files)}


def test_game_that_fails_a_header_filter_is_not_replayed(import_games):
    assert import_games(PGN + format_pgn("e5", {}), min_rating=2000, strict=True).skipped == {"rating": 5}


def test_reading_stops_when_first_games_is_reached(import_games):
    imported = import_games("e4\ne4\nd4\ne5\nc4\n", "rows.txt", first_games=2, strict=True)
    assert (imported.moves, imported.counts.read) == (["e2e4", "d2d4"], 3)


@pytest.mark.parametrize(
    "table",
    [
        {"min_rating": 2000, "max_rating": 1000},
        {"min_plies": -1},
        {"speeds": ("fast",)},
        {"exclude_months": ("2019-13",)},
        {"first_games": 0},
        {"validation_share": 10},
        {"split_by": "player"},
    ],
)
def test_invalid_filters_raise_config_error(table):
    with pytest.raises(ConfigError):
        Filters(**table)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({"Site": "https://lichess.org/abcd1234"}, {"GameId": "abcd1234"}, True),
        ({"Site": "https://lichess.org/abcd1234"}, {"Site": "https://lichess.org/ABCD1234"}, False),
        ({"Link": "https://www.chess.com/game/live/123456789"}, {"Link": "chess.com/live/game/123456789"}, True),
        ({"Site": "London"}, None, False),
        ({"Site": "https://lichess.org/study/abcd1234"}, None, False),
        ({"Site": "https://lichess.org/analysis"}, None, False),
        ({"Site": "https://lichess.org/"}, None, False),
        ({"GameId": "1"}, None, False),
    ],
)
def test_only_equal_game_ids_make_different_moves_duplicates(import_games, first, second, is_same):
    pgn = format_pgn("e4", first) + format_pgn("d4", second or first)
    assert import_games(pgn).skipped == ({"duplicate": 1} if is_same else {})
    assert import_games(pgn, keep_duplicates=True).counts.kept == 2


def test_duplicate_detector_matches_python_sets():
    rng = np.random.default_rng(0)
    detector = DuplicateDetector()
    kept_hashes = set()
    kept_ids = set()
    for batch_size in rng.integers(0, 200, 60):
        move_hashes = rng.integers(0, 5000, batch_size).astype(np.uint64) << np.uint64(51)
        ids = (rng.integers(0, 9000, batch_size) * rng.integers(0, 2, batch_size)).astype(np.uint64)
        duplicate_mask = detector.find_duplicates(move_hashes, ids)
        for move_hash, game_id, is_duplicate in zip(move_hashes, ids, duplicate_mask, strict=True):
            assert is_duplicate == (move_hash in kept_hashes or game_id in kept_ids - {0})
            if not is_duplicate:
                kept_hashes.add(move_hash)
                kept_ids.add(game_id)
        detector.add_games(move_hashes[~duplicate_mask], ids[~duplicate_mask])


def compute_splitmix_hash(values):
    state = 0x9E3779B97F4A7C15
    mask = (1 << 64) - 1
    for value in values:
        state = (state ^ value) + 0x9E3779B97F4A7C15 & mask
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & mask
        state = (state ^ state >> 27) * 0x94D049BB133111EB & mask
        state ^= state >> 31
    return state


def test_split_depends_only_on_the_move_hash(import_games, pgn_games, final_boards, uci_games):
    shuffled = random.Random(0).sample(pgn_games, len(pgn_games))
    corpus = import_games(
        "".join(shuffled + pgn_games), validation_share=0.25, test_share=0.25, keep_duplicates=True
    ).corpus
    hashes = [
        compute_splitmix_hash(
            move.from_square | move.to_square << 6 | (move.promotion or 0) << 12 for move in board.move_stack
        )
        for board in final_boards
    ]
    for split, quarters in zip(SPLITS, [(0, 1), (2,), (3,)], strict=True):
        games = read_all_games(corpus.split(split))
        expected = [game for game, value in zip(uci_games, hashes, strict=True) if value >> 62 in quarters]
        assert sorted(format_uci_games(games)) == sorted(expected * 2)
        assert compute_move_hashes(games).tolist() == corpus.read_move_hashes(split).tolist()


def test_split_by_id_ignores_the_moves_and_matches_the_shares():
    hashes = np.zeros(20_001, np.uint64)
    ids = np.arange(20_001, dtype=np.uint64)
    splits = assign_splits(hashes, ids, Filters(split_by="id", validation_share=0.1, test_share=0.1))
    assert splits[0] == 0
    np.testing.assert_allclose(np.bincount(splits) / len(splits), [0.8, 0.1, 0.1], atol=0.01)


def test_corpus_take_matches_games_in_memory(import_games, pgn_games, uci_games):
    store = import_games("".join(pgn_games)).corpus.get_all_games()
    games = Games.from_uci(game.split() for game in uci_games)
    cases = [(np.array([7, 0, 7, 79]), 9), (np.array([3, 2]), np.array([0, 500])), (np.arange(0), None)]
    for game_indices, max_plies in cases:
        actual = store.take(game_indices, max_plies)
        expected = games.take(game_indices, max_plies)
        assert actual.moves.tolist() == expected.moves.tolist()
        assert actual.offsets.tolist() == expected.offsets.tolist()
        assert actual.clocks is None


@pytest.fixture
def month_paths(tmp_path, pgn_games):
    (tmp_path / "jan.pgn").write_text(PGN_WITH_CLOCKS + "".join(pgn_games[:50]))
    (tmp_path / "feb.pgn").write_text("".join(pgn_games[40:]) + PGN_WITH_CLOCKS + "1. h4 {[%clk 0:00:09]} *")
    return tmp_path / "jan.pgn", tmp_path / "feb.pgn"


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_appending_equals_preparing_both_sources_and_reads_only_the_new_one(month_paths, tmp_path):
    january_path, february_path = month_paths
    filters = Filters(max_plies=150)
    progress_calls = []
    combined = data.prepare([january_path, february_path], tmp_path / "both", filters)
    for name in ("extended", "appended"):
        data.prepare([january_path], tmp_path / name, filters)
    data.prepare([january_path, february_path], tmp_path / "extended", filters, progress=progress_calls.append)
    january_path.unlink()
    for _ in range(2):
        data.prepare([february_path], tmp_path / "appended", append=True, progress=progress_calls.append)
    assert len(progress_calls) == 2
    assert (
        read_directory(tmp_path / "extended") == read_directory(tmp_path / "appended") == read_directory(combined.path)
    )


def test_rejected_or_failed_prepare_leaves_the_corpus_unchanged(month_paths, tmp_path):
    january_path, february_path = month_paths
    output_directory = tmp_path / "corpus"
    before = read_directory(data.prepare([january_path], output_directory).path)
    (tmp_path / "bad.txt").write_text("e5")
    with pytest.raises(ConfigError, match="--append"):
        data.prepare([february_path], output_directory)
    with pytest.raises(ConfigError, match="other filters"):
        data.prepare([february_path], output_directory, Filters(rated=True), append=True)
    for mode in ("append", "force"):
        with pytest.raises(DataError, match="not legal"):
            data.prepare(
                [february_path, tmp_path / "bad.txt"],
                output_directory,
                options=ReadOptions(strict=True),
                **{mode: True},
            )
    with pytest.raises(ConfigError, match="not part of a corpus"):
        data.prepare([february_path], tmp_path, force=True)
    assert read_directory(output_directory) == before
    assert [source.name for source in data.prepare([february_path], output_directory, force=True).manifest.sources] == [
        str(february_path)
    ]


def test_manifest_stores_each_kind_of_source_as_a_flat_object(import_games, tmp_path):
    corpus = import_games("1. c4 *").corpus
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset" / "train.pgn").write_text("1. d4 *")
    file_path = tmp_path / "e4.pgn"
    file_path.write_text("1. e4 *")
    combined = data.prepare([file_path, corpus.path, tmp_path / "dataset"], tmp_path / "combined", split="train")
    file_digest = hashlib.sha256(b"1. e4 *").hexdigest()
    revision = hashlib.sha256(hashlib.sha256(b"1. d4 *").hexdigest().encode()).hexdigest()
    counts = {"games_read": 1, "games_kept": 1}
    assert json.loads((combined.path / "corpus.json").read_text())["sources"] == [
        {"name": str(file_path), "sha256": file_digest, "column": None} | counts,
        {"name": str(corpus.path), "fingerprint": corpus.fingerprint} | counts,
        {"name": str(tmp_path / "dataset"), "revision": revision, "subset": None, "split": "train", "column": None}
        | counts,
    ]
    assert [source.identity for source in combined.manifest.sources] == [
        FileIdentity(file_digest, None),
        CorpusIdentity(corpus.fingerprint),
        DatasetIdentity(revision, None, "train", None),
    ]


def test_damaged_or_newer_corpus_is_refused(import_games):
    directory = import_games(PGN).corpus.path
    manifest = json.loads((directory / "corpus.json").read_text())
    (directory / "moves.bin").write_bytes(b"")
    for change, cause in [({}, "truncated"), ({"version": 99}, "Upgrade"), ({"sizes": None}, "damaged")]:
        (directory / "corpus.json").write_text(json.dumps(manifest | change))
        with pytest.raises(FormatError, match=cause):
            Corpus(directory)


@pytest.mark.parametrize("name", ["a.pgn", "a.pgn.zst", "a.parquet", "a.jsonl.gz", "a.csv", "a.txt"])
def test_export_round_trips(import_games, month_paths, tmp_path, name):
    before = import_games(month_paths[0])
    assert data.export_sources([before.corpus.path], tmp_path / name) == len(before.moves)
    after = import_games(tmp_path / name)
    assert (after.moves, after.skipped) == (before.moves, {})
    assert after.corpus.manifest.split_fingerprint == before.corpus.manifest.split_fingerprint
    if name != "a.txt":
        assert after.games.info.tolist() == before.games.info.tolist()
    if name not in ("a.txt", "a.csv"):  # these hold no clocks
        assert after.corpus.fingerprint == before.corpus.fingerprint


def test_python_chess_reads_an_exported_split(import_games, month_paths, tmp_path):
    corpus = import_games(month_paths[0], validation_share=0.0, test_share=0.9).corpus
    data.export_sources([corpus.path], tmp_path / "test.pgn", split="test")
    pgn = (tmp_path / "test.pgn").read_text()
    file = io.StringIO(pgn)
    games = list(iter(lambda: chess.pgn.read_game(file), None))
    expected = format_uci_games(read_all_games(corpus.split("test")))
    assert [" ".join(move.uci() for move in game.mainline_moves()) for game in games] == expected
    assert max(map(len, pgn.splitlines())) < 80
    with pytest.raises(ConfigError, match="--force"):
        data.export_sources([corpus.path], tmp_path / "test.pgn")


def test_histograms_count_every_game(import_games):
    assert data.describe_sources([import_games(PGN).corpus.path]).histograms == {
        "rating": {"unknown": 2, "800-999": 1, "2000-2199": 2},
        "plies": {"0-19": 5},
        "speed": {"unknown": 1, "bullet": 1, "blitz": 1, "rapid": 1, "correspondence": 1},
        "time_control": {"60+0": 1, "300+5": 1, "479+0": 1, "unknown": 2},
        "result": {"*": 2, "1-0": 1, "0-1": 1, "1/2-1/2": 1},
    }


def test_commands_prepare_from_standard_input_show_and_export(run_cli, tmp_path, monkeypatch):
    (tmp_path / "preset.toml").write_text("[data.filters]\nknown_result = true\nmin_rating = 2000\n")
    flags = ["--filters", "preset.toml", "--min-rating", 1, "--speeds", "blitz,rapid", "--json"]
    report = json.loads(run_cli("data", "prepare", "-", "--out", "corpus", *flags, input=PGN + PGN).stdout)
    assert (report["games_read"], report["games_kept"]) == (10, 2)
    assert report["skipped"] == {"duplicate": 2, "rating": 4, "speed": 2}
    monkeypatch.chdir(tmp_path)
    assert "2000-2199" in CliRunner().invoke(app, ["data", "show", "corpus"]).stdout
    assert CliRunner().invoke(app, ["data", "export", "corpus", "--out", "rows.txt"]).exit_code == 0
    assert (tmp_path / "rows.txt").read_text() == "WPa2a3\nWPb2b3\n"


def test_counts_are_printed_when_no_game_is_kept(run_cli, tmp_path):
    process = run_cli("data", "prepare", "-", "--out", "corpus", "--json", input="e5\n")
    assert (process.returncode, process.stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert json.loads(process.stdout)["skipped"] == {"illegal_move": 1}


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGKILL")
@pytest.mark.parametrize("append", [False, True])
def test_killed_command_leaves_no_partial_corpus(month_paths, tmp_path, append):
    january_path, february_path = month_paths
    output_directory = tmp_path / "out" / "corpus"
    before = data.prepare([january_path], output_directory).fingerprint if append else None
    command = [
        sys.executable,
        "-m",
        "tinychess",
        "data",
        "prepare",
        "-",
        "--out",
        output_directory,
        "--workers",
        "1",
        "--append",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        # The write returns only when the command has consumed nearly all of it, and so has stored its first block.
        process.stdin.write(february_path.read_bytes() + (b"\n1. e4 {" + b"x" * 1000 + b"} *") * 14_000)
        process.stdin.flush()
        process.send_signal(signal.SIGKILL)
    assert (Corpus(output_directory).fingerprint if output_directory.exists() else None) == before
    data.prepare([january_path, february_path], output_directory)
    assert read_directory(output_directory) == read_directory(
        data.prepare([january_path, february_path], tmp_path / "clean").path
    )
    assert list(output_directory.parent.iterdir()) == [output_directory]
