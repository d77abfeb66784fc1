"""The tokens of each tokenizer. It imports transformers only on demand, so that `budget` starts quickly."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.rules.moves import SQUARE_NAMES
from tinychess.utils import custom_code
from tinychess.utils.config import build_unknown_name_error, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The average length of a move in human games, in tokens.
TOKENS_PER_MOVE = {
    "square-pair": 3.0,
    "piece-square": 4.3,
    "uci": 1.0,
    "piece-uci": 1.0,
    "san": 3.1,
    "square-triple": 3.0,
    "pretrained": 2.6,
}
CUSTOM_TOKENIZER = "own"  # the stored name of a user's tokenizer
TOKENIZER_NAMES = ("square-pair", "piece-square", "uci", "piece-uci", "san")

RESULT_TOKENS = ("<white_win>", "<black_win>", "<draw>")
RATING_BUCKETS = range(1000, 2600, 100)
# Each with its minimum duration in seconds: base + 40 x increment.
SPEED_TOKENS = {"<bullet>": 0, "<blitz>": 180, "<rapid>": 480, "<classical>": 1500}
CONDITION_TOKENS = (*(f"<{side}:{rating}>" for side in ("white", "black") for rating in RATING_BUCKETS), *SPEED_TOKENS)
SETUP_TOKEN = "<setup>"  # starts a game from a list of pieces

# For measuring a custom tokenizer's tokens per move, by notation.
_SAMPLE_MOVES = {
    "arena": ["WPe2e4", "BPd7d5", "WPe4d5(x)", "BNg8f6", "WBf1b5(+)", "BBc8d7"],
    "san": ["e4", "d5", "exd5", "Nf6", "Bb5+", "Bd7"],
}
_TOKENIZER_CACHE: dict["Vocabulary", "PreTrainedTokenizerBase"] = {}


def get_rating_token(side: str, rating: int) -> str:
    bucket = min(max(rating // 100 * 100, RATING_BUCKETS[0]), RATING_BUCKETS[-1])
    return f"<{side}:{bucket}>"


def get_speed_token(duration_seconds: int) -> str:
    return [token for token, min_seconds in SPEED_TOKENS.items() if duration_seconds >= min_seconds][-1]


def _list_uci_moves() -> list[str]:
    moves = [source + target for source in SQUARE_NAMES for target in SQUARE_NAMES if source != target]
    promoting_moves = [
        move for move in moves if move[1] + move[3] in ("78", "21") and abs(ord(move[0]) - ord(move[2])) <= 1
    ]
    return moves + [move + piece for move in promoting_moves for piece in "nbrq"]


def _build_custom_tokenizer(code_hash: str) -> "PreTrainedTokenizerBase":
    """Like `from_pretrained`, pass the class the path of each file in its `vocab_files_names`."""
    from transformers import PreTrainedTokenizer

    tokenizer_class = custom_code.load_subclass(code_hash, "tokenizer.py", PreTrainedTokenizer)
    directory = custom_code.get_trusted_path(code_hash).parent
    paths = {argument: directory / name for argument, name in tokenizer_class.vocab_files_names.items()}
    with custom_code.translate_user_errors("tokenizer.py"):
        return tokenizer_class(**{argument: str(path) for argument, path in paths.items() if path.is_file()})


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """The `[tokenizer]` table of a preset."""

    name: str = "square-pair"
    separator: str = " "
    results: bool = False  # three result tokens, in place of [UNK]
    ratings: bool = False  # rating and time-control tokens: inputs, never targets
    setups: bool = False  # the input token that starts a set-up position
    both_squares: bool = False  # for `san`: a move in the arena's notation keeps its from-square, as in Ng1f3
    pad_to: int = 0  # unused tokens fill the vocabulary to this size; for `pretrained`, its actual size
    source: str | None = None  # for `pretrained`: a Hub name or a directory
    code: str | None = None  # the hash of a user's tokenizer.py, which a preset names as `file`

    def __post_init__(self) -> None:
        is_custom = self.name == CUSTOM_TOKENIZER
        is_pretrained = self.name == "pretrained"
        require(is_custom == (self.code is not None), "A tokenizer has either a name or a file, not both.")
        require(not is_pretrained or (self.source and self.pad_to), "A pretrained tokenizer needs source and pad_to.")
        require(
            not (is_custom or is_pretrained) or not (self.results or self.ratings),
            f"tokenizer.results and tokenizer.ratings are for the tokenizers that tinychess defines, not {self.name}.",
        )
        if self.name not in TOKENS_PER_MOVE and not is_custom:
            raise build_unknown_name_error("tokenizer", self.name, TOKENS_PER_MOVE)
        require(not self.setups or self.name == "piece-square", "tokenizer.setups needs the piece-square tokenizer.")
        require(not self.both_squares or self.name == "san", "tokenizer.both_squares needs the san tokenizer.")
        require(self.separator in (" ", "\n"), f"tokenizer.separator is a space or a newline, not {self.separator!r}.")

    @cached_property
    def tokens(self) -> list[str]:
        """All tokens, in order of id."""
        if self.name in (CUSTOM_TOKENIZER, "pretrained"):
            token_to_id = self.get_tokenizer().get_vocab()
            has_no_gap = sorted(token_to_id.values()) == list(range(len(token_to_id)))
            require(has_no_gap, "A tokenizer's ids must run from 0 with no gap.")
            return sorted(token_to_id, key=token_to_id.get)
        tokens = ["[PAD]", "[BOS]", "[EOS]", *(RESULT_TOKENS if self.results else ["[UNK]"]), *self._list_move_tokens()]
        tokens += [f"[UNUSED{token_id}]" for token_id in range(len(tokens), self.pad_to)]
        return tokens + self._list_input_only_tokens()

    def _list_move_tokens(self) -> list[str]:
        if self.has_whole_moves:
            return _list_uci_moves()
        squares = [self.separator, *SQUARE_NAMES]
        promotions = [f"={piece}" for piece in "NBRQ"]
        if self.name == "piece-square":
            pieces = [color + piece for color in "WB" for piece in "PNBRQK"]
            return [*squares, *promotions, *pieces, "(x)", "(+)", "(x+)", "(+*)", "(x+*)"]
        if self.name == "san":
            return [*squares, *promotions, *"NBRQKabcdefgh12345678x+#", "O-O", "O-O-O"]
        return [*squares, *"nbrq"]

    def _list_input_only_tokens(self) -> list[str]:
        tokens = list(CONDITION_TOKENS) if self.ratings else []
        return [*tokens, SETUP_TOKEN] if self.setups else tokens

    @property
    def has_whole_moves(self) -> bool:
        return self.name in ("uci", "piece-uci")

    @property
    def tag_count(self) -> int:
        """The number of tags that an id can carry besides its token: the empty tag, and each piece with its marks."""
        return 1 + 12 * 4 if self.name == "piece-uci" else 0

    @property
    def size(self) -> int:
        return self.pad_to if self.name == "pretrained" else len(self.tokens)

    @property
    def output_size(self) -> int:
        """The number of tokens, from id 0, that a model can output."""
        return self.size - len(self._list_input_only_tokens())

    @property
    def special_ids(self) -> dict[str, int]:
        tokenizer = self.get_tokenizer()
        special_ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        require(None not in special_ids.values(), "A tokenizer needs a pad_token, a bos_token and an eos_token.")
        return special_ids

    @property
    def notation(self) -> str:
        if self.name == CUSTOM_TOKENIZER:
            return getattr(self.get_tokenizer(), "notation", "arena")
        return "san" if self.name in ("san", "pretrained") else "arena"

    @cached_property
    def tokens_per_move(self) -> float:
        if self.name == CUSTOM_TOKENIZER:
            moves = _SAMPLE_MOVES[self.notation]
            return len(self.get_tokenizer().tokenize(" ".join(moves))) / len(moves)
        return TOKENS_PER_MOVE[self.name]

    def get_tokenizer(self, saved_directory: Path | None = None) -> "PreTrainedTokenizerBase":
        """Return the cached tokenizer. A pretrained one loads from `saved_directory`, if given, and not the Hub."""
        if self not in _TOKENIZER_CACHE:
            _TOKENIZER_CACHE[self] = self._build_tokenizer(saved_directory)
        return _TOKENIZER_CACHE[self]

    def _build_tokenizer(self, saved_directory: Path | None) -> "PreTrainedTokenizerBase":
        from tinychess.tokenizers.pretrained import load_pretrained_tokenizer
        from tinychess.tokenizers.tokenizer import ChessTokenizer

        if self.code:
            return _build_custom_tokenizer(self.code)
        if self.name != "pretrained":
            return ChessTokenizer(None, self.tokens, self.name, self.separator, both_squares=self.both_squares)
        tokenizer = load_pretrained_tokenizer(saved_directory or str(self.source))
        require(len(tokenizer) == self.pad_to, f"Set tokenizer.pad_to = {len(tokenizer)}, the size of {self.source}.")
        return tokenizer
