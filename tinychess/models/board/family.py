"""The board family's `ModelFamily`. It imports torch only inside methods."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from tinychess.models.base import ApplicabilityRule, FlopRates, ModelCost, ModelFamily
from tinychess.models.board.cost import estimate_board_cost
from tinychess.models.board.settings import LATENT_FIELD_TOKENIZERS, BoardSettings, BoardTrainingSettings
from tinychess.rules.moves import SQUARE_NAMES
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER, Vocabulary
from tinychess.utils.config import require

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tinychess.inference.engine import InferenceEngine
    from tinychess.models.causality import TrainingPath
    from tinychess.models.objective import Objective
    from tinychess.tokenizers.move_encoder import MoveEncoder

_TRAINING_METHOD_NAMES = ("number_moves", "embed_moves", "compute_memory_state", "compute_outputs")
_VERSION_1_METHOD_NAMES = ("read_moves", "recall", "judge")


def has_board_methods(model: object) -> bool:
    """Whether `model` has the methods that training and the engine call. A copy from release 0.1.0 does not."""
    return all(hasattr(model, name) for name in _TRAINING_METHOD_NAMES)


def get_scheme(model: "PreTrainedModel") -> str:
    """The tokenizer that `model` reads. A copy from before latent fields has no such setting."""
    return getattr(model.config, "scheme", "piece-square")


def _has_version_1_methods(model: object) -> bool:
    return all(hasattr(model, name) for name in _VERSION_1_METHOD_NAMES)


def _require_board_methods(model: object) -> None:
    if has_board_methods(model):
        return
    require(
        not _has_version_1_methods(model),
        "model.py is a board model from release 0.1.0 (`read_moves`, `recall`, `judge`), which still evaluates, "
        "packages and plays, but cannot be trained. Run `tinychess new DIRECTORY --family board`, repeat your edits "
        "in its model.py, and train that with --init to reuse your weights.",
    )
    missing_names = ", ".join(f"`{name}`" for name in _TRAINING_METHOD_NAMES if not hasattr(model, name))
    require(False, f"model.py lacks {missing_names}, which the board family needs for training. Restore each method.")


def _find_separator_id(tokens: list[str]) -> int:
    first_square_id = tokens.index("a1") if "a1" in tokens else 0
    squares = tokens[first_square_id : first_square_id + 64]
    promotions = [token[-1:].lower() for token in tokens[first_square_id + 64 : first_square_id + 68]]
    require(
        squares == SQUARE_NAMES and tokens[first_square_id - 1].isspace() and promotions == [*"nbrq"],
        "The board family needs these tokens in a row: the separator, a1 to h8, and the promotions to N, B, R and Q.",
    )
    return first_square_id - 1


class BoardFamily(ModelFamily[BoardSettings, BoardTrainingSettings]):
    name = "board"
    settings_class = BoardTrainingSettings
    config_class_name = "BoardConfig"
    model_class_name = "BoardModel"

    # A custom tokenizer has no latent fields, so its tokens must name the piece.
    tokenizer_names = ("piece-square", *LATENT_FIELD_TOKENIZERS, CUSTOM_TOKENIZER)
    supports_both_squares = True
    released_hashes = frozenset(
        {
            "4337f854f8476d18b1b734f1e8136f2a613ebecae02a51d6bb1a2d1d78b51820",  # 0.1.0
            "c523d24cc6f64bbb70ac9aeb9f4e3e103adddfd1efaec2cd663347631201b1f0",  # commit f86edfe
            "e6c86bfd47e6089229e89669be8626e175b134aa679e502f764af7cf59f5fe6d",  # commit 15a9f7a
            "56a9f730b23568ebd21d8a47f0fa998a8b96570e91b50b222cab1c3b4af6e2d5",  # submissions/record
            "95f97acb2aa429b0d300084cf5cfdb3d3029ab37585549f30003878cb239e7f7",  # with latent fields
            "ef0ea0954836b75e4dc9c5f9da66001bd1f73a141476122286b9c47cb4e7d741",  # submissions/record-human
        }
    )
    max_values: ClassVar[Mapping[str, int]] = {
        "model.move_width": 8192,
        "model.slot_size": 1024,
        "model.score_heads": 256,
        "model.recent_moves": 64,
        "model.legality_heads": 256,
        "model.preference_heads": 256,
    }
    changeable_model_keys = frozenset({"strictness"})  # it only weights two trained outputs against each other
    solver_keys = ("model.feed_forward", "model.width", "model.heads", "model.move_width")
    prefers_fp32_on_cpu = True  # its CPU kernels are fp32
    probe_input_name = "memory"
    min_sweep_parameter_count = 500_000
    custom_model_notes = (
        "# - Start with `Block`. The trainer calls `number_moves`, `embed_moves`, `compute_memory_state` and\n"
        "#   `compute_outputs`, and reads every field of `BoardOutputs`.\n"
        "# - Training traces those methods. Unchanged operations run as fused kernels, and the rest runs in torch.\n"
        "#   Write `x.shape[0]`, not `len(x)`, and do not branch on a tensor: such a module runs entirely in torch.\n"
    )

    def estimate_cost(self, model_settings: BoardSettings, vocabulary: Vocabulary) -> ModelCost:
        return estimate_board_cost(model_settings, vocabulary)

    def validate_settings(self, settings: BoardTrainingSettings) -> None:
        require(settings.model.value_head or not settings.loss.value, "loss.value needs model.value_head = true.")
        require(
            settings.model.recent_moves == 1 or settings.tokenizer.name not in LATENT_FIELD_TOKENIZERS,
            f"model.recent_moves must be 1 with the {settings.tokenizer.name} tokenizer. Use piece-square for more.",
        )
        require(
            settings.loss.fields or settings.tokenizer.name not in LATENT_FIELD_TOKENIZERS,
            f"loss.fields must be above 0: without it, a model cannot learn to read {settings.tokenizer.name}.",
        )

    def list_applicability_rules(self, settings: BoardTrainingSettings, has_data: bool) -> list[ApplicabilityRule]:
        return [
            ApplicabilityRule(not settings.init, ("tokenizer.results",), "a board model cannot write a result"),
            ApplicabilityRule(
                settings.tokenizer.name not in LATENT_FIELD_TOKENIZERS,
                ("loss.fields",),
                "only the square-pair, uci and san tokenizers have latent fields",
            ),
            ApplicabilityRule(
                settings.tokenizer.name in LATENT_FIELD_TOKENIZERS,
                ("loss.gates",),
                "with latent fields, loss.fields includes it",
            ),
            ApplicabilityRule(
                not settings.optimizer.shared_lr,
                ("optimizer.context_lr", "optimizer.table_decay"),
                "optimizer.shared_lr is 0",
            ),
            ApplicabilityRule(
                not settings.init and not settings.data.setups,
                ("tokenizer.setups",),
                "data.setups is 0, so the model would never see a set-up position",
            ),
            ApplicabilityRule(
                not settings.init and not settings.loss.value,
                ("model.value_head",),
                "loss.value is 0, so the head would not be trained",
            ),
            ApplicabilityRule(settings.model.relative_tables, ("optimizer.table_lr",), "model.relative_tables is true"),
            ApplicabilityRule(
                not settings.data.labelled,
                ("loss.engine", "loss.engine_temperature"),
                "it applies to labelled games, and data.labelled is 0",
            ),
            ApplicabilityRule(
                not has_data, ("loss.value",), "generated games have no result to learn, and there is no --data"
            ),
        ]

    def scale_settings(self, model_settings: BoardSettings, layer_count: int, width: int) -> BoardSettings:
        return replace(
            model_settings,
            layers=layer_count,
            width=width,
            heads=min(width // 4, max(8, width // 8)),
            move_width=min(2 * width, max(64, width // 256 * 256)),
            feed_forward=width,
        )

    def get_config_arguments(self, model_settings: BoardSettings, vocabulary: Vocabulary) -> dict[str, object]:
        if vocabulary.name == "uci":  # its first move has the id that the separator has in the other vocabularies
            return {"separator_id": vocabulary.tokens.index("a1b1"), "scheme": "uci"}
        scheme = vocabulary.name if vocabulary.name in LATENT_FIELD_TOKENIZERS else "piece-square"
        return {"separator_id": _find_separator_id(vocabulary.tokens), "scheme": scheme}

    def recognizes_model(self, model: "PreTrainedModel") -> bool:
        return has_board_methods(model) or _has_version_1_methods(model)

    def measure_flop_rates(self, model: "PreTrainedModel", vocabulary: Vocabulary) -> FlopRates:
        from tinychess.models.board.flop_counting import measure_board_flop_rates, measure_trunk_flop_rates

        if has_board_methods(model):
            return measure_board_flop_rates(model, vocabulary)
        return measure_trunk_flop_rates(model)

    def list_training_paths(self, model: "PreTrainedModel") -> list["TrainingPath"]:
        from tinychess.models.board.training_path import BOARD_PATH

        return [BOARD_PATH] if has_board_methods(model) else []

    def build_objective(
        self, model: "PreTrainedModel", move_encoder: "MoveEncoder", settings: BoardTrainingSettings
    ) -> "Objective":
        from tinychess.models.board.objective import BoardObjective

        _require_board_methods(model)
        tokenizer_name = settings.tokenizer.name
        require(
            tokenizer_name not in LATENT_FIELD_TOKENIZERS or get_scheme(model) == tokenizer_name,
            f"model.py has no latent fields, which the {tokenizer_name} tokenizer needs. Use piece-square, or run "
            "`tinychess new DIRECTORY --family board` and repeat your edits in its model.py.",
        )
        return BoardObjective(model, move_encoder, settings)

    def build_engine(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", *, use_kernels: bool = True
    ) -> "InferenceEngine":
        from tinychess.models.board.engine import BoardEngine, Version1BoardEngine
        from tinychess.models.board.field_engine import FIELD_ENGINE_CLASSES

        if not has_board_methods(model):
            return Version1BoardEngine(model, tokenizer)
        engine_class = FIELD_ENGINE_CLASSES.get(get_scheme(model), BoardEngine)
        return engine_class(model, tokenizer, use_kernels=use_kernels)

    def find_export_obstacle(self, model: "PreTrainedModel") -> str | None:
        if get_scheme(model) not in LATENT_FIELD_TOKENIZERS:
            return None
        return (
            f"a board model reads the {get_scheme(model)} tokenizer in a loop over the moves, which the exporter "
            "cannot record. Train with piece-square"
        )

    def describe_architecture(self, settings: BoardTrainingSettings) -> str:
        return (
            "A linear-attention layer (a gated linear recurrence) reads the moves into 64 memory slots. A transformer "
            f"of {settings.model.layers} layers and width {settings.model.width} runs over the slots, with sigmoid "
            "attention and learned tables for pairs of slots. Two heads score every pair of squares, one for legality "
            "and one for preference."
        )

    def describe_token_embedding(self, settings: BoardTrainingSettings) -> str:
        if settings.tokenizer.name not in LATENT_FIELD_TOKENIZERS:
            return ""
        if settings.tokenizer.name != "san":
            return (
                "its tokens do not say which piece moved or whether the target square was occupied, so the model "
                "predicts both from its memory, move by move"
            )
        return (
            "the model predicts each move's from-square, its piece and whether its target square was occupied from "
            "its memory, move by move, and a learned head writes its answer in SAN. If every move of the prompt names "
            "both squares, as in the arena, it answers with both squares"
        )

    def uses_legal_move_labels(self, settings: BoardTrainingSettings, has_data: bool) -> bool:
        return True

    def describe_training_methods(self, settings: BoardTrainingSettings) -> list[str]:
        sentences = []
        if settings.tokenizer.name in LATENT_FIELD_TOKENIZERS:
            sentences.append(
                "It was trained with field labels, which are absent at inference: its memory was given the true piece "
                "and squares of every move and whether its target was occupied, and the heads that predict them, "
                "which are part of the entry, were given the piece on each square. A further label told the memory "
                "to erase the slot of a move's from-square and to write to that of its to-square."
            )
        if settings.tokenizer.name == "san":
            sentences.append(
                "Its heads that read and write SAN were given legal moves, each with its squares and its tokens."
            )
        if settings.loss.gates and settings.tokenizer.name not in LATENT_FIELD_TOKENIZERS:
            sentences.append(
                "A label told the memory to erase the slot of a move's from-square and to write to that of its "
                "to-square."
            )
        if settings.model.reflection:
            sentences.append(
                "A learned gate reverses the rows of its 8 x 8 grid of slots before and after the trunk. The gate's "
                "label was whether Black is to move."
            )
        if settings.loss.maps:
            sentences.append(
                "A second probe read attacked squares, pinned pieces and answers to check from its last layer."
            )
        if settings.data.setups:
            sentences.append(
                f"{settings.data.setups:.0%} of the games began from a set-up position, as a list of pieces."
            )
        if settings.loss.value:
            sentences.append(
                "Its value head learned the results of people's games, and the scores of any engine labels."
            )
        if settings.model.relative_tables:
            sentences.append(
                "Its pair tables, which are initialised to zero, hold one learned value for each offset between "
                "squares on an 8 x 8 grid."
            )
        elif settings.optimizer.shared_lr:
            sentences.append(
                "The optimiser gave entries of the pair tables, which are initialised to zero, the same step when "
                "their squares have the same offset on an 8 x 8 grid."
            )
        return sentences

    def describe_teachers(self, settings: BoardTrainingSettings) -> list[str]:
        if not (settings.loss.material or settings.loss.mates):
            return []
        return [
            "A small rule-based teacher, absent at inference, marked the moves that do best in one exchange of "
            "material, and those that give or avoid mate in one."
        ]


FAMILY = BoardFamily()
