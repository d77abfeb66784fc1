"""Write artifacts.tar.xz and expected.json. Run it only with release 0.1.0 (commit ebc07ab) installed."""

import json
import math
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import chess
import chess.pgn

import tinychess
from tinychess.api.data import prepare
from tinychess.api.new import new
from tinychess.api.sweep import Listener, sweep
from tinychess.games import generated

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
WORKING_DIRECTORY = Path("/tmp/tinychess-v1")  # runs and sweeps store absolute paths
COMMON_SETTINGS = {
    "batch.games": 4,
    "data.max_plies": 40,
    "schedule.warmup_steps": 1,
    "schedule.validations": 2,
    "schedule.validation_games": 4,
    "schedule.scored_positions": 4,
    "model.layers": 1,
    "model.heads": 2,
}
SETTINGS = {
    "board": COMMON_SETTINGS | {"model.width": 8, "model.move_width": 16, "model.feed_forward": 8},
    "transformer": COMMON_SETTINGS
    | {"model.width": 16, "model.feed_forward": 16, "tokenizer.name": "piece-square", "loss.probe": 0.0},
}
MODEL_EDITS = {
    "board": ("        return ops.linear(hidden, self.down.weight, self.down.bias, x)\n", "0.5 * hidden"),
    "transformer": ("        return x + functional.dropout(self.down(hidden), dropout)\n", "0.5 * hidden"),
}
GAMES = [
    "",
    "e4 e5 Nf3 Nc6 Bc4 Bc5",  # castling is legal
    "e4 a6 e5 d5",  # en passant is legal
    "d4 e6 c4 Bb4+",
    "a4 b5 axb5 h6 b6 h5 bxa7 h4",  # promotion is legal
    "e4 c5 Nf3 d6 d4 cxd4 Nxd4 Nf6 Nc3 a6 Be3 e5 Nb3 Be6 f3 Be7 Qd2 O-O O-O-O",
]
SPACE = """\
time = "{time}"
search_share = {search_share}
trial_share = 0.03
trial_positions = 4
final_positions = 4

[[candidates]]
preset = "transformer"
first = [{{}}, {{ optimizer.adamw_lr = 0.02 }}]
winner = {{ optimizer.muon_lr = 0.5 }}

[candidates.search]
optimizer.adamw_lr = {{ low = 0.01, high = 0.05, log = true }}

[candidates.settings]
{settings}
"""


def write_pgn(path, game_count):
    games = generated.draw(0, 0, game_count, split="train", max_plies=40)
    with path.open("w") as file:
        for index in range(game_count):
            game = chess.pgn.Game()
            game.add_line(map(chess.Move.from_uci, games.spelled(index)))
            result = game.end().board().result().replace("*", "1-0")
            game.headers.update(Event="Rated Rapid game", Site=f"https://lichess.org/{index:08}", Result=result)
            game.headers.update(WhiteElo="2100", BlackElo="2250", TimeControl="600+5", Termination="Normal")
            print(game, end="\n\n", file=file)


def record_outputs(model):
    """Return the greedy move and the log-probability of every legal move, for each of GAMES."""
    player = tinychess.load(model, trust_remote_code=True)
    outputs = {}
    for game in GAMES:
        log_probabilities = {move.uci(): round(math.log(p), 5) for move, p in player.probabilities(game).items()}
        outputs[game] = {"move": player.move(game).uci(), "log_probabilities": log_probabilities}
    return outputs


def interrupt(*_):
    raise KeyboardInterrupt


def create_runs(expected):
    for family, settings in SETTINGS.items():
        model_path = new(f"custom-{family}", family=family) / "model.py"
        line, replacement = MODEL_EDITS[family]
        assert line in model_path.read_text()
        model_path.write_text(model_path.read_text().replace(line, line.replace("hidden", replacement)))
        custom_settings = {key: value for key, value in settings.items() if key != "tokenizer.name"}
        data = {"data": "corpus"} if family == "transformer" else {}
        for kind, arguments in {
            "finished": {"preset": family, "settings": settings, **data},
            "stopped": {"preset": family, "settings": settings, **data},
            "custom": {"preset": f"custom-{family}", "settings": custom_settings},
        }.items():
            run = f"runs/{kind}-{family}"
            arguments |= {"out": run, "steps": 8, "precision": "fp32", "device": "cpu"}
            with suppress(KeyboardInterrupt):
                tinychess.train(**arguments, **({} if kind == "finished" else {"on_validation": interrupt}))
            expected["train_arguments"][run] = arguments
            expected["outputs"][run] = record_outputs(run)
            if kind != "finished":
                shutil.copytree(run, "resumed")
                tinychess.train(**arguments | {"out": "resumed"})
                expected["resumed_outputs"][run] = record_outputs("resumed")
                shutil.rmtree("resumed")
        entry = tinychess.package(f"runs/finished-{family}", out=f"entries/{family}", positions=4)["entry"]
        expected["outputs"][entry] = record_outputs(entry)
    entry = tinychess.package("runs/custom-transformer", out="entries/custom-transformer", positions=4)["entry"]
    expected["outputs"][entry] = record_outputs(entry)


def create_sweeps(expected):
    def interrupt_late(row):
        if row["progress"] >= 0.9:
            interrupt()

    settings = SETTINGS["transformer"] | {"schedule.validations": 20}
    settings_text = "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    Path("searching.toml").write_text(SPACE.format(time="8s", search_share=0.9, settings=settings_text))
    Path("winner.toml").write_text(SPACE.format(time="60s", search_share=0.03, settings=settings_text))
    for space, listener in {
        "searching.toml": Listener(trial_ended=interrupt),
        "winner.toml": Listener(validated=interrupt_late),
        "quick": Listener(progressed=interrupt),
        "custom-board": Listener(progressed=interrupt),
    }.items():
        with suppress(KeyboardInterrupt):
            sweep(space, listener=listener, device="cpu")
        (directory,) = Path("submissions").glob(f"chess-{Path(space).stem}-*.sweep")
        expected["sweep_names"][space] = directory.stem


def clear_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive():
    with tarfile.open(OUTPUT_DIRECTORY / "artifacts.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=clear_metadata)


def main():
    assert not hasattr(tinychess.files, "require_replaceable"), "The installed tinychess is not release 0.1.0."
    WORKING_DIRECTORY.mkdir()
    os.chdir(WORKING_DIRECTORY)
    write_pgn(Path("games.pgn"), 200)
    corpus = prepare(["games.pgn"], "corpus")
    split_sizes = {split: len(corpus.split(split)) for split in ("train", "validation", "test")}
    expected = {"corpus": {"fingerprint": corpus.fingerprint, "split_sizes": split_sizes}}
    expected |= {"train_arguments": {}, "sweep_names": {}, "outputs": {}, "resumed_outputs": {}}
    create_runs(expected)
    create_sweeps(expected)
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
    write_archive()


if __name__ == "__main__":
    main()
