"""Parse randomly mutated PGN with numba's bounds checks on: `python tests/games/fuzz_parser.py SECONDS [SEED]`.

For any text, the parser must not crash, must keep only legal games, and must return the same games for any block
boundaries.
"""

import os
import random
import sys
import time
from itertools import pairwise

os.environ["NUMBA_BOUNDSCHECK"] = "1"

from tinychess.games.filters import Filters
from tinychess.games.games import compute_offsets
from tinychess.games.reading import text
from tinychess.games.reading.text import Layout
from tinychess.rules.replay import find_first_illegal_plies

GAMES = [
    b'[Event "Rated Blitz game"]\n[Site "https://lichess.org/abcd1234"]\n[WhiteElo "1500"]\n[TimeControl "60+1"]\n'
    b'[UTCDate "2020.01.02"]\n[Result "1-0"]\n\n1. e4 {[%clk 0:01:00.5]} 1... d5 (1... e5 $1 (1... c5)) 2. e5 f5\n'
    b"3. exf6 e.p. Nc6 4. fxg7 Be6 ; note\n5. gxh8=Q Qd6 6. Nf3 O-O-O 7. Be2 a6 8. 0-0+!? 1-0\n\n",
    b"WPe2e4 BPd7d5 WPe4d5(x) BQd8d5(x) WNg1f3 BQd5e4(+) WBf1e2 BPa7a6 WKe1g1(o)\n",
    b'[Link "https://www.chess.com/game/live/123456789012"] [FEN ""] e2e4 e7e5 Ng1-f3 b8c6 f1c4 f8c5 e1h1 *\n',
    b'[Event Open]\n[White Title \'FM\']\n[Opening\n"a\nb"]\nPlyCount: 7\n[TimeControl "G/90; +30 sec\n\n'
    b"1. e4N {[%c\nlk\n0:0\n1:00]} c5 N 2. B3 \xe2\x86\x91 c4 3. nf3 nc6 4. bb2 0.5 - 0.5\n",
    # A line with nothing but moves and numbers, which is scanned 64 bytes at a time.
    b"1. e4 d5 2. exd5 c6 3. dxc6 Nf6 4. cxb7 Nbd7 5. bxa8=Q e6 6. Bb5 Be7 7. Bxd7+ Nxd7 8. Nf3 O-O 9. d3 Nf6 "
    b"10. Nbd2 Nd5 11. O-O Qc7 12. Qxa7 h6 13. Ne4 h5 14. Nfg5 h4 15. Qh5 h3 16. Qh7# 1-0\n",
]
FRAGMENTS = [
    *(bytes([byte]) for byte in b'{}()[]";%$*\\\n\r .-0189:abhxKO\x1e\xff\0'),
    b"\n\n1.",
    b"\n[Event ",
    b"%clk ",
]
FRAGMENTS += [
    b"9" * 30,
    b"1/2",
    b"--",
    b"\xef\xbb\xbf",
    b"\xc2\xbd",
    b'\n[Date "',
    b'\n[TimeControl "',
    b'\n[BlackElo "',
]


def mutate_game(rng):
    game = bytearray(rng.choice(GAMES))
    for _ in range(rng.choice([0, 1, 1, 2, 5, 30])):
        offset = rng.randrange(len(game) + 1)
        game[offset : offset + rng.choice([0, 0, 1, 1, 4, 400])] = rng.choice([*FRAGMENTS, b"", rng.randbytes(2)])
    return bytes(game)


def parse_blocks(blocks, layout):
    """Return each game's description, record and moves, after checking that the moves are legal."""
    games = []
    for batch in text.parse_text("fuzz", blocks, layout, Filters(), 1):
        offsets = compute_offsets(batch.records["plies"])
        assert (find_first_illegal_plies(batch.moves, offsets) == -1).all()
        for index, (start, stop) in enumerate(pairwise(offsets)):
            games.append(
                (batch.describe_game(index), batch.records[index].tobytes(), batch.moves[start:stop].tobytes())
            )
    return games


def check_seed(seed):
    """Parse one mutated text as one block and as two, and return its number of games."""
    rng = random.Random(seed)
    layout = rng.choice([Layout.PGN, Layout.PGN, Layout.LINES, Layout.TABLE_ROWS])
    terminator = b"\n\x1e" if layout == Layout.TABLE_ROWS else b"\n"
    games = [mutate_game(rng) + terminator for _ in range(rng.choice([1, 40, 200]))]
    games[-1] = games[-1][: rng.randrange(len(games[-1]) + 1)]
    middle_index = len(games) // 2  # two blocks, so that no game extends into a third
    blocks = [b"".join(games[:middle_index]), b"".join(games[middle_index:])]
    assert parse_blocks(blocks, layout) == parse_blocks([b"".join(games)], layout)
    return len(games)


def run_fuzzer(duration_seconds, seed=0):
    parse_blocks(GAMES, Layout.PGN)  # compile before timing starts
    text.BLOCK_BYTES = 1  # so that blocks are never merged
    deadline = time.monotonic() + duration_seconds
    game_count = 0
    while time.monotonic() < deadline:
        try:
            game_count += check_seed(seed)
        except BaseException:
            print(f"Seed {seed} failed.")
            raise
        seed += 1
    print(f"Checked {game_count:,} games with no failure.")


if __name__ == "__main__":
    run_fuzzer(*map(int, sys.argv[1:]))
