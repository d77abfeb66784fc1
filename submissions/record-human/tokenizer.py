# SPDX-License-Identifier: MIT
"""Tokenizes the moves of a chess game. It parses move notation, and has no knowledge of the rules.

A move is written `WPe7d8=Q(x+)`, `WPe7d8(xQ+)` or `e7d8q`; any white space separates moves. Schemes:

    square-pair     e7  d8  q  <separator>
    square-triple   e7  d8  q                    three tokens a move: the separator stands for "no promotion"
    piece-square    WP  e7  d8  =Q  (x+)  <separator>
    uci             e7d8q
    piece-uci       WPe7d8q(x+)                  the id of e7d8q, plus the vocabulary's size times the tag of WP(x+)
    san             e  x  d8  =Q  +  <separator>    also reads plain SAN

With `both_squares`, `san` keeps the from-square of a move that names one: e7  x  d8  =Q  +  <separator>.
"""

import json
import re
from pathlib import Path
from typing import ClassVar

from transformers import PreTrainedTokenizer

_MOVE = re.compile(r"([WB][PNBRQK])?([a-h][1-8])([a-h][1-8])([=()xEoO+*#QRBNqrbn]*)")
_PROMOTION = re.compile("[QRBNqrbn]")
_SAN_TOKEN = re.compile(r"O-O-O|O-O|[a-h][1-8]|=[QRBN]|.")
_TAGS = ["", *(side + piece + marks for marks in ("", "(x)", "(+)", "(x+)") for side in "WB" for piece in "PNBRQK")]
_TAG_INDICES = {tag: index for index, tag in enumerate(_TAGS)}
_TAGGED_TOKEN = re.compile(r"([WB].)(\w+)(.*)")  # piece, move, marks


def _tokenize_as_san(piece: str, source: str, target: str, capture: str, promotion_tokens: list[str]) -> list[str]:
    """Return a move's SAN tokens up to the check mark. Disambiguation depends on the board, so it is omitted."""
    if piece[1] == "K" and source[0] == "e" and target[0] in "cg":
        return ["O-O" if target[0] == "g" else "O-O-O"]
    pawn_prefix = source[0] if capture else ""
    prefix = pawn_prefix if piece[1] == "P" else piece[1]
    return [*prefix, *capture, target, *promotion_tokens]


class ChessTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "vocab.json"}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    def __init__(
        self,
        vocab_file: str | None = None,
        tokens: list[str] | None = None,
        scheme: str = "square-pair",
        separator: str = " ",
        both_squares: bool = False,
        **kwargs: object,
    ) -> None:
        if tokens is None:
            self._token_to_id = json.loads(Path(str(vocab_file)).read_text(encoding="utf-8"))
        else:
            self._token_to_id = {token: token_id for token_id, token in enumerate(tokens)}
        self._id_to_token = {token_id: token for token, token_id in self._token_to_id.items()}
        self.scheme = scheme
        self.separator = separator
        self.both_squares = both_squares
        self.notation = "san" if scheme == "san" else "arena"
        self.tagged = scheme == "piece-uci"  # input ids carry a tag, and output ids do not
        defaults = {
            "pad_token": "[PAD]",
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
            "unk_token": "[UNK]" if "[UNK]" in self._token_to_id else "[PAD]",
            "padding_side": "left",
            "truncation_side": "left",
            "clean_up_tokenization_spaces": False,
        }
        super().__init__(scheme=scheme, separator=separator, both_squares=both_squares, **defaults | kwargs)

    def spell(self, word: str) -> list[str]:
        """Return the tokens of one move. The arena's prompt has no trailing separator, so each move ends with one."""
        match = _MOVE.fullmatch(word)
        if self.scheme == "san" and not (match and match[1]):
            return [*_SAN_TOKEN.findall(word), self.separator]
        if not match:
            return [str(self.unk_token)]
        piece, source, target, suffix = match.groups()
        promotion_match = _PROMOTION.search(suffix)
        promotion = promotion_match[0].lower() if promotion_match else ""
        if self.scheme == "uci" or (self.tagged and not piece):
            return [source + target + promotion]
        if self.scheme == "square-triple":
            return [source, target, promotion or self.separator]
        if self.scheme == "square-pair":
            return [source, target, *promotion, self.separator]

        capture = "x" if "x" in suffix else ""
        mate = "*" if "*" in suffix or "#" in suffix else ""
        check = "+" if "+" in suffix or mate else ""
        if self.tagged:
            return [piece + source + target + promotion + (f"({capture}{check})" if capture or check else "")]
        promotion_tokens = ["=" + promotion.upper()] if promotion else []
        if self.scheme == "piece-square":
            mark_tokens = [f"({capture}{check}{mate})"] if capture or check else []
            return [piece or str(self.unk_token), source, target, *promotion_tokens, *mark_tokens, self.separator]
        if self.both_squares:
            san_tokens = [*piece[1].strip("P"), source, *capture, target, *promotion_tokens]
        else:
            san_tokens = _tokenize_as_san(piece, source, target, capture, promotion_tokens)
        return [*san_tokens, *("#" if mate else check), self.separator]

    def _tokenize(self, text: str, **_: object) -> list[str]:
        return [token for word in text.split() for token in ([word] if word[0] == "<" else self.spell(word))]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        # The arena reads a `b` within three characters of a move as a promotion, so three spaces separate whole moves.
        if self.scheme.endswith("uci"):
            return "   ".join(tokens)
        return "".join(token + " " if token[0] in "<[" and len(tokens) > 1 else token for token in tokens)

    def build_inputs_with_special_tokens(self, ids: list[int], pair: list[int] | None = None) -> list[int]:
        ids = ids + (pair or [])
        return ids if ids[:1] == [self.bos_token_id] else [self.bos_token_id, *ids]

    def truncate_sequences(
        self, ids: list[int], pair_ids: list[int] | None = None, num_tokens_to_remove: int = 0, *_: object, **__: object
    ) -> tuple[list[int], list[int] | None, list[int]]:
        """Remove the oldest moves in pairs, so that the remainder starts with a complete move of White's."""
        if num_tokens_to_remove <= 0:
            return ids, pair_ids, []
        tokens = [self._convert_id_to_token(token_id) for token_id in ids]
        header_length = next((index for index, token in enumerate(tokens) if token[0] not in "<["), len(ids))
        if self.scheme in ("uci", "piece-uci", "square-triple"):
            move_starts = list(range(header_length, len(ids), 3 if self.scheme == "square-triple" else 1))
        else:
            move_starts = [header_length] + [index + 1 for index, token in enumerate(tokens) if token == self.separator]
        min_start = header_length + num_tokens_to_remove
        new_start = next((start for start in move_starts[::2] if start >= min_start), len(ids))
        return ids[:header_length] + ids[new_start:], pair_ids, []

    @property
    def vocab_size(self) -> int:
        return len(self._token_to_id)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._token_to_id)

    def _convert_token_to_id(self, token: str) -> int:
        match = _TAGGED_TOKEN.fullmatch(token) if self.tagged else None
        if match:
            piece, move, marks = match.groups()
            if move in self._token_to_id and piece + marks in _TAG_INDICES:
                return self._token_to_id[move] + len(self._token_to_id) * _TAG_INDICES[piece + marks]
        return self._token_to_id[token if token in self._token_to_id else str(self.unk_token)]

    def _convert_id_to_token(self, index: int) -> str:
        tag_index, move_id = divmod(index, len(self._token_to_id))
        if self.tagged and 0 < tag_index < len(_TAGS):
            tag = _TAGS[tag_index]
            return tag[:2] + self._id_to_token[move_id] + tag[2:]
        return self._id_to_token.get(index, str(self.unk_token))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / (f"{filename_prefix}-vocab.json" if filename_prefix else "vocab.json")
        path.write_text(json.dumps(self._token_to_id, indent=0), encoding="utf-8")
        return (str(path),)
