"""A reference implementation of the arena on python-chess, one position at a time. It imports nothing of tinychess.

The tests compare tinychess with it, and benchmarks/evaluation.py uses it as the baseline.
"""

import math
import random
import re

import chess
import torch

PIECE_VALUES = {
    chess.PAWN: 100,
    chess.KNIGHT: 320,
    chess.BISHOP: 330,
    chess.ROOK: 500,
    chess.QUEEN: 900,
    chess.KING: 20000,
}
PAWN_ROWS = (
    "10 10 20 30 30 20 10 10  5 5 10 25 25 10 5 5  0 0 0 20 20 0 0 0  5 -5 -10 0 0 -10 -5 5  5 10 10 -20 -20 10 10 5"
)
PAWN_BONUS = [0] * 8 + [50] * 8 + [int(number) for number in PAWN_ROWS.split()] + [0] * 8


def build_board(uci_moves):
    board = chess.Board()
    for move in uci_moves:
        board.push_uci(move)
    return board


def format_history(board, notation="arena"):
    replay_board = chess.Board()
    words = []
    for move in board.move_stack:
        if notation == "san":
            words.append(replay_board.san_and_push(move))
            continue
        word = "BW"[replay_board.turn] + replay_board.piece_at(move.from_square).symbol().upper() + move.uci()[:4]
        if move.promotion:
            word += "=" + move.uci()[4].upper()
        marks = "x" if replay_board.is_capture(move) else ""
        replay_board.push(move)
        if replay_board.is_check():
            marks += "+*" if replay_board.is_checkmate() else "+"
        words.append(word + (f"({marks})" if marks else ""))
    return words


def encode_prompt(model, tokenizer, board, notation="arena"):
    text = " ".join([tokenizer.bos_token, *format_history(board, notation)])
    max_length = getattr(model.config, "n_ctx", 512) - 20
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=max_length)["input_ids"]


def extract_move(text):
    squares = re.findall("[a-h][1-8]", text)
    if len(squares) < 2:
        return None
    promotion = re.search("[qrbn]", text.split(squares[1], 1)[1][:3].lower())
    return squares[0] + squares[1] + (promotion[0] if promotion else "")


@torch.no_grad()
def generate_text(model, tokenizer, input_ids, temperature, uniform_samples):
    generated_ids = []
    for step in range(20):
        logits = model(input_ids=input_ids).logits[:, -1]
        if not temperature:
            token_id = logits.argmax(-1, keepdim=True)
        elif uniform_samples is None:
            token_id = torch.multinomial((logits / temperature).softmax(-1), 1)
        else:
            cumulative = (logits / temperature).softmax(-1).double().cumsum(-1)
            token_id = torch.searchsorted(cumulative, float(uniform_samples[step]) * cumulative[:, -1:], right=True)
        text = tokenizer.decode(token_id[0])
        if text == tokenizer.eos_token or text.isspace():
            break
        generated_ids.append(int(token_id))
        input_ids = torch.cat([input_ids, token_id], 1)
    return tokenizer.decode(generated_ids, skip_special_tokens=True)


def request_move(model, tokenizer, board, retry_samples=None, notation="arena"):
    """Return the first legal move of three attempts, or None, and the number of failed attempts."""
    input_ids = encode_prompt(model, tokenizer, board, notation)
    is_san = notation == "san"
    legal_moves = {board.san(move).rstrip("+#") if is_san else move.uci(): move for move in board.legal_moves}
    for attempt, temperature in enumerate((0, 0.75, 1.0)):
        uniform_samples = None if retry_samples is None else retry_samples[attempt - 1]
        text = generate_text(model, tokenizer, input_ids, temperature, uniform_samples)
        if move := legal_moves.get(text.rstrip("+#") if is_san else extract_move(text)):
            return move.uci(), attempt
    return None, 3


def evaluate_position(board):
    if board.is_checkmate():
        return -30000 if board.turn else 30000
    if board.is_stalemate() or board.is_insufficient_material():
        return 0
    score = board.legal_moves.count() * (1 if board.turn else -1)
    for square, piece in board.piece_map().items():
        bonus = PAWN_BONUS[63 - square if piece.color else square] if piece.piece_type == chess.PAWN else 0
        score += (PIECE_VALUES[piece.piece_type] + bonus) * (1 if piece.color else -1)
    return score


def search_best_move(board, depth=2, alpha=-math.inf, beta=math.inf):
    """Return the score for the side to move, and its best move."""
    if depth == 0 or board.is_game_over():
        return evaluate_position(board) * (1 if board.turn else -1), None
    best_score = -math.inf
    best_move = None
    for move in sorted(board.legal_moves, key=lambda move: (not board.is_capture(move), not board.gives_check(move))):
        board.push(move)
        score = -search_best_move(board, depth - 1, -beta, -max(alpha, best_score))[0]
        board.pop()
        if score > best_score:
            best_score = score
            best_move = move
        if score >= beta:
            break
    return best_score, best_move


def play_official_games(model, tokenizer, move_count=500):
    """Return, for each of the model's turns, the move that was played and the number of failed attempts."""
    random.seed(42)
    torch.manual_seed(42)
    turns = []
    while len(turns) < move_count:
        board = chess.Board()
        while board.fullmove_number <= 25 and len(turns) < move_count and not board.is_game_over():
            if board.turn == chess.WHITE:
                move, failure_count = request_move(model, tokenizer, board)
                move = move or random.choice(sorted(legal_move.uci() for legal_move in board.legal_moves))
                turns.append((move, failure_count))
                board.push_uci(move)
            else:
                board.push(search_best_move(board)[1])
    return turns
