"""Monte Carlo tree search (PUCT) with a model's move probabilities and value. Leaves are evaluated in batches.

Scores are expected game scores, from 0 to 1. The rules decide mates and draws, and proven mates propagate to the root.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chess
import numpy as np

from tinychess.arena.opponent import decode_move, encode_move, pack_position
from tinychess.games.games import compute_offsets
from tinychess.inference.analyser import Analyser, require_finite_outputs
from tinychess.inference.engine import DecodingState, inference_context
from tinychess.inference.replayed_game import list_legal_moves
from tinychess.inference.threads import get_worker_count, run_batches
from tinychess.rules.moves import MATE, MOVE_MASK

NODE_BYTE_COUNT = 3200  # of a node with 35 legal moves, for converting a memory limit to a node count
_EXPLORATION_WEIGHT = 1.0
_UNVISITED_PENALTY = 0.15  # below its parent's score, once all the prior probability has been visited
_PRIOR_TEMPERATURE = 1.3
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 64
_MIN_THREAD_BATCH_SIZE = 8
_NODES_PER_BATCH_ROW = 4  # a batch that is large relative to the tree would visit mostly bad moves
_MAX_QUIET_PLY_COUNT = 100

# From the token ids that each row adds to the root's prompt, to the state of those rows.
PromptExtender = Callable[[list[np.ndarray]], DecodingState]


class SearchLine(NamedTuple):
    moves: list[chess.Move]  # the principal variation
    expected_score: float  # of the side to move at the root
    mate_in: int | None = None  # in moves, if a mate is proven; negative if the side to move is mated


class _Node:
    """A position. Its arrays have an element for each legal move, and its scores are those of its side to move."""

    __slots__ = (
        *("board", "children", "is_draw", "key", "mate_plies", "moves", "pending_counts", "priors", "score"),
        *("score_sums", "token_ids", "visit_counts"),
    )

    def __init__(self, board: chess.Board, moves: np.ndarray, token_ids: np.ndarray) -> None:
        self.board = board
        self.key = pack_position(board).tobytes()
        self.moves = moves  # annotated
        self.token_ids = token_ids  # of the moves from the root
        self.children: dict[int, _Node] = {}
        self.score: float | None = None  # the model's or an exact one; None while the node waits in a batch
        self.mate_plies: int | None = None  # until a proven mate: odd if the side to move wins, even if it loses
        self.is_draw = False
        self.priors = np.zeros(len(moves))
        self.score_sums = np.zeros(len(moves))
        self.visit_counts = np.zeros(len(moves), np.int32)
        self.pending_counts = np.zeros(len(moves), np.int32)

    @property
    def is_solved(self) -> bool:
        return self.is_draw or self.mate_plies is not None

    def set_mate(self, ply_count: int) -> None:
        self.mate_plies = ply_count
        self.score = float(ply_count % 2)

    def select_move_index(self) -> int:
        assert self.score is not None
        is_visited = self.visit_counts > 0
        mean_score = (self.score + self.score_sums.sum()) / (1 + self.visit_counts.sum())
        unvisited_score = max(0.0, mean_score - _UNVISITED_PENALTY * math.sqrt(self.priors @ is_visited))
        scores = np.where(is_visited, self.score_sums / np.maximum(self.visit_counts, 1), unvisited_score)
        counts = self.visit_counts + self.pending_counts
        return int((scores + _EXPLORATION_WEIGHT * math.sqrt(1 + counts.sum()) * self.priors / (1 + counts)).argmax())

    def propagate_mate(self, move_index: int) -> None:
        """Apply the proven mate of a child."""
        child_plies = self.children[move_index].mate_plies
        assert child_plies is not None
        if child_plies % 2 == 0:
            if self.mate_plies is None or child_plies + 1 < self.mate_plies:
                self.set_mate(child_plies + 1)
            return
        self.score_sums[move_index] = 0
        self.priors[move_index] = 0  # so that the move is never selected again
        losing_plies = [child.mate_plies for child in self.children.values() if (child.mate_plies or 0) % 2]
        if len(losing_plies) == len(self.moves):
            self.set_mate(1 + max(filter(None, losing_plies)))

    def rank_moves(self) -> list[int]:
        """Move indices, best first: quick wins, then by visits and prior, then slow losses."""
        outcomes = np.zeros(len(self.moves))
        for move_index, child in self.children.items():
            if child.mate_plies is not None:
                outcomes[move_index] = (-1 if child.mate_plies % 2 else 1) / (1 + child.mate_plies)
        return np.lexsort((-self.priors, -self.visit_counts, -outcomes)).tolist()


_Path = list[tuple[_Node, int]]  # each node from the root, with the index of the move taken in it


def _list_repeatable_keys(board: chess.Board) -> set[bytes]:
    """The keys of the game's earlier positions, back to its last capture or pawn move."""
    board = board.copy(stack=board.halfmove_clock)
    keys = set()
    while board.move_stack:
        board.pop()
        keys.add(pack_position(board).tobytes())
    return keys


class TreeSearch:
    """`moves` are the annotated candidates at the root, and `state` is the root's prompt, prefilled.

    A node is one visit of a leaf. The first repetition of a position counts as a draw.
    """

    def __init__(
        self,
        analyser: Analyser,
        board: chess.Board,
        moves: np.ndarray,
        state: DecodingState,
        extend_prompt: PromptExtender,
    ) -> None:
        self._engine = analyser.engine
        self._use_kernels = analyser.use_kernels
        self._extend_prompt = extend_prompt
        self._is_traced = False  # whether `extend_prompt` has run, after which threads may share it
        self._game_keys = _list_repeatable_keys(board)
        self._root = _Node(board.copy(stack=False), moves, np.empty(0, np.int64))
        with inference_context(self._engine.model):
            self._store_outputs([self._root], state)
        self._solve_mate_in_one(self._root)
        self.node_count = 1

    @property
    def is_solved(self) -> bool:
        return self._root.is_solved

    def is_decided(self, remaining_node_count: float) -> bool:
        """Whether so many more nodes cannot give another move the most visits."""
        visit_counts = np.sort(self._root.visit_counts[self._root.priors > 0])
        return len(visit_counts) < 2 or visit_counts[-1] - visit_counts[-2] > remaining_node_count

    def _store_outputs(self, nodes: list[_Node], state: DecodingState) -> None:
        assert state.expected_scores is not None
        offsets = compute_offsets([len(node.moves) for node in nodes])
        row_indices = np.repeat(np.arange(len(nodes)), np.diff(offsets))
        moves = np.concatenate([node.moves for node in nodes])
        weights = np.exp(self._engine.score_moves(state, row_indices, moves).moves / _PRIOR_TEMPERATURE)
        scores = state.expected_scores.cpu().numpy()
        require_finite_outputs(np.concatenate([weights, scores]))
        for node, node_weights, score in zip(nodes, np.split(weights, offsets[1:-1]), scores.tolist(), strict=True):
            node.priors = node_weights / node_weights.sum()
            node.score = score

    def _evaluate_leaves(self, leaves: list[_Node]) -> None:
        def process_part(part: list[_Node]) -> None:
            self._store_outputs(part, self._extend_prompt([leaf.token_ids for leaf in part]))

        max_part_count = get_worker_count(self._engine) if self._is_traced else 1
        part_count = max(1, min(max_part_count, len(leaves) // _MIN_THREAD_BATCH_SIZE))
        run_batches(self._engine, process_part, [leaves[index::part_count] for index in range(part_count)])
        self._is_traced = True

    def _create_child(self, parent: _Node, move_index: int) -> _Node:
        move = int(parent.moves[move_index])
        board = parent.board.copy(stack=False)
        board.push(decode_move(move))
        board.clear_stack()
        token_ids = np.concatenate([parent.token_ids, self._engine.prompt_encoder.encode_move(move)])
        child = _Node(board, list_legal_moves(board, self._use_kernels), token_ids)
        parent.children[move_index] = child
        if move & MATE:
            child.set_mate(0)
        return child

    def _solve_mate_in_one(self, node: _Node) -> None:
        for move_index in np.flatnonzero(node.moves & MATE).tolist():
            self._create_child(node, move_index)
            node.propagate_mate(move_index)

    def _is_draw(self, node: _Node, path: _Path) -> bool:
        return (
            not len(node.moves)
            or node.board.halfmove_clock >= _MAX_QUIET_PLY_COUNT
            or node.key in self._game_keys
            or any(ancestor.key == node.key for ancestor, _ in path)
            or node.board.is_insufficient_material()
        )

    def _select_leaf(self, root_move_index: int | None) -> tuple[_Path, _Node, bool]:
        """Return the path, on which each move is marked as pending, its leaf, and whether that is a new node."""
        node = self._root
        path: _Path = []
        move_index = node.select_move_index() if root_move_index is None else root_move_index
        while True:
            node.pending_counts[move_index] += 1
            path.append((node, move_index))
            if move_index not in node.children:
                break
            node = node.children[move_index]
            if node.is_solved or node.score is None:
                return path, node, False
            move_index = node.select_move_index()
        leaf = self._create_child(node, move_index)
        if not leaf.is_solved and self._is_draw(leaf, path):
            leaf.is_draw = True
            leaf.score = 0.5
        else:
            self._solve_mate_in_one(leaf)
        return path, leaf, True

    def _back_up(self, path: _Path, leaf: _Node) -> None:
        assert leaf.score is not None
        score = leaf.score
        for node, move_index in reversed(path):
            score = 1 - score
            node.pending_counts[move_index] -= 1
            node.visit_counts[move_index] += 1
            node.score_sums[move_index] += score
            if node.children[move_index].mate_plies is not None:
                node.propagate_mate(move_index)
        self.node_count += 1

    def _visit_leaves(self, root_move_indices: Sequence[int | None]) -> None:
        """One descent for each element, through that move of the root, or with None through the selected one."""
        batch: list[tuple[_Path, _Node]] = []
        collided_paths = []
        for root_move_index in root_move_indices:
            if root_move_index is None and self.is_solved:
                break
            path, leaf, is_new = self._select_leaf(root_move_index)
            if leaf.is_solved:
                self._back_up(path, leaf)
            elif is_new:
                batch.append((path, leaf))
            else:  # the leaf is already in the batch; the pending marks steer later descents away from it
                collided_paths.append(path)
        if batch:
            self._evaluate_leaves([leaf for _, leaf in batch])
        for path, leaf in batch:
            self._back_up(path, leaf)
        for path in collided_paths:
            for node, move_index in path:
                node.pending_counts[move_index] -= 1

    def run_batch(self, max_node_count: int) -> None:
        """Add at least one node and at most `max_node_count`, with one forward pass. The root must not be solved."""
        batch_size = max(self.node_count // _NODES_PER_BATCH_ROW, _MIN_BATCH_SIZE)
        self._visit_leaves([None] * min(batch_size, _MAX_BATCH_SIZE, max_node_count))

    def _find_move_index(self, move: chess.Move) -> int:
        return (self._root.moves & MOVE_MASK).tolist().index(encode_move(move))

    def visit_moves(self, moves: list[chess.Move]) -> None:
        """Evaluate the position after each of `moves`, so that its line has a score."""
        self._visit_leaves([self._find_move_index(move) for move in moves])

    def list_best_moves(self, count: int) -> list[chess.Move]:
        return [decode_move(int(self._root.moves[index])) for index in self._root.rank_moves()[:count]]

    def get_line(self, move: chess.Move) -> SearchLine:
        """The line that starts with `move`. If that has no visit, its score is the root's."""
        root = self._root
        move_index = self._find_move_index(move)
        moves = [move]
        child = node = root.children.get(move_index)
        while node is not None and not node.is_draw and len(node.moves):
            best_index = node.rank_moves()[0]
            moves.append(decode_move(int(node.moves[best_index])))
            node = node.children.get(best_index)
        if child is None:
            assert root.score is not None
            return SearchLine(moves, root.score)
        if child.mate_plies is None:
            return SearchLine(moves, float(root.score_sums[move_index] / root.visit_counts[move_index]))
        move_count = child.mate_plies // 2 + 1
        return SearchLine(moves, 0.0, -move_count) if child.mate_plies % 2 else SearchLine(moves, 1.0, move_count)
