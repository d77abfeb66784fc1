# SPDX-License-Identifier: MIT
"""Turns a game's moves into tokens. It knows how moves are spelled, and nothing of how pieces move.

A move is written `WPe7d8=Q(x+)`, `WPe7d8(xQ+)` or `e7d8q`; moves are parted by any white space. Schemes:

    square-pair     e7  d8  q  <separator>
    square-triple   e7  d8  q                    three tokens a move: the separator stands for "no promotion"
    piece-square    WP  e7  d8  =Q  (x+)  <separator>
    uci             e7d8q
    piece-uci       WPe7d8q(x+)                  the id of e7d8q, plus the vocabulary's size times the tag of WP(x+)
    san             e  x  d8  =Q  +  <separator>    also reads plain SAN
"""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedTokenizer

_MOVE = re.compile(r"([WB][PNBRQK])?([a-h][1-8])([a-h][1-8])([=()xEoO+*#QRBNqrbn]*)")
_PROMOTION = re.compile("[QRBNqrbn]")
_SAN_TOKEN = re.compile(r"O-O-O|O-O|[a-h][1-8]|=[QRBN]|.")
_TAGS = ["", *(side + piece + marks for marks in ("", "(x)", "(+)", "(x+)") for side in "WB" for piece in "PNBRQK")]
_TAG_NUMBERS = {tag: number for number, tag in enumerate(_TAGS)}
_TAGGED = re.compile(r"([WB].)(\w+)(.*)")


class ChessTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "vocab.json"}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    def __init__(
        self,
        vocab_file: str | None = None,
        tokens: list[str] | None = None,
        scheme: str = "square-pair",
        separator: str = " ",
        **kwargs: Any,
    ) -> None:
        if tokens is None:
            self._ids = json.loads(Path(str(vocab_file)).read_text(encoding="utf-8"))
        else:
            self._ids = {token: number for number, token in enumerate(tokens)}
        self._tokens = {number: token for token, number in self._ids.items()}
        self.scheme, self.separator = scheme, separator
        self.notation = "san" if scheme == "san" else "arena"
        self.tagged = scheme == "piece-uci"  # a model reads tagged moves, and writes them without
        defaults = {
            "pad_token": "[PAD]",
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
            "unk_token": "[UNK]" if "[UNK]" in self._ids else "[PAD]",
            "padding_side": "left",
            "truncation_side": "left",
            "clean_up_tokenization_spaces": False,
        }
        super().__init__(scheme=scheme, separator=separator, **defaults | kwargs)

    def spell(self, word: str) -> list[str]:
        """The tokens of one move. The arena's prompt has no trailing separator, so each move brings its own."""
        match = _MOVE.fullmatch(word)
        if self.scheme == "san" and not (match and match[1]):
            return [*_SAN_TOKEN.findall(word), self.separator]
        if not match:
            return [str(self.unk_token)]
        piece, source, target, rest = match.groups()
        promotion = "".join(_PROMOTION.findall(rest)[:1]).lower()
        if self.scheme == "uci" or (self.tagged and not piece):
            return [source + target + promotion]
        if self.scheme == "square-triple":
            return [source, target, promotion or self.separator]
        if self.scheme == "square-pair":
            return [source, target, *promotion, self.separator]
        promoted = ["=" + promotion.upper()] if promotion else []
        capture, check = "x" * ("x" in rest), "+*" if "*" in rest or "#" in rest else "+" * ("+" in rest)
        if self.tagged:
            return [piece + source + target + promotion + (f"({capture}{check[:1]})" if capture or check else "")]
        if self.scheme == "piece-square":
            marks = [f"({capture}{check})"] if capture or check else []
            return [piece or str(self.unk_token), source, target, *promoted, *marks, self.separator]
        # Which of two like pieces SAN would have to name depends on the board, so this spelling names neither.
        head = source[0] * len(capture) if piece[1] == "P" else piece[1]
        body = [*head, *capture, target, *promoted]
        if piece[1] == "K" and source[0] == "e" and target[0] in "cg":
            body = ["O-O" if target[0] == "g" else "O-O-O"]
        return [*body, *check.replace("+*", "#"), self.separator]

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return [token for word in text.split() for token in ([word] if word[0] == "<" else self.spell(word))]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        # The arena takes a `b` within three characters of a move for a promotion, so whole moves stand three apart.
        if self.scheme.endswith("uci"):
            return "   ".join(tokens)
        return "".join(token + " " if token[0] in "<[" and len(tokens) > 1 else token for token in tokens)

    def build_inputs_with_special_tokens(self, ids: list[int], pair: list[int] | None = None) -> list[int]:
        ids = ids + (pair or [])
        return ids if ids[:1] == [self.bos_token_id] else [self.bos_token_id, *ids]

    def truncate_sequences(
        self, ids: list[int], pair_ids: list[int] | None = None, num_tokens_to_remove: int = 0, *_: Any, **__: Any
    ) -> tuple[list[int], list[int] | None, list[int]]:
        """Drop the oldest moves, in pairs, so that what is left still begins with a whole move of White's."""
        if num_tokens_to_remove <= 0:
            return ids, pair_ids, []
        tokens = [self._convert_id_to_token(number) for number in ids]
        header = next((i for i, token in enumerate(tokens) if token[0] not in "<["), len(ids))
        if self.scheme in ("uci", "piece-uci", "square-triple"):
            starts = list(range(header, len(ids), 3 if self.scheme == "square-triple" else 1))
        else:
            starts = [header] + [i + 1 for i, token in enumerate(tokens) if token == self.separator]
        cut = next((start for start in starts[::2] if start - header >= num_tokens_to_remove), len(ids))
        return ids[:header] + ids[cut:], pair_ids, []

    @property
    def vocab_size(self) -> int:
        return len(self._ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def _convert_token_to_id(self, token: str) -> int:
        parts = _TAGGED.fullmatch(token) if self.tagged else None
        if parts and parts[2] in self._ids and parts[1] + parts[3] in _TAG_NUMBERS:
            return self._ids[parts[2]] + len(self._ids) * _TAG_NUMBERS[parts[1] + parts[3]]
        return self._ids[token if token in self._ids else str(self.unk_token)]

    def _convert_id_to_token(self, index: int) -> str:
        tag, move = divmod(index, len(self._ids))
        if self.tagged and 0 < tag < len(_TAGS):
            return _TAGS[tag][:2] + self._tokens[move] + _TAGS[tag][2:]
        return self._tokens.get(index, str(self.unk_token))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / (f"{filename_prefix}-vocab.json" if filename_prefix else "vocab.json")
        path.write_text(json.dumps(self._ids, indent=0), encoding="utf-8")
        return (str(path),)
