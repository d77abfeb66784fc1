"""The limit of every size that `eval` and `check` accept. docs/evaluation.md and docs/extending.md list them."""

MAX_POSITIONS = 1_000_000  # in one suite
MAX_HUMAN_PLIES = 10_000
MAX_GENERATED_PLIES = 1_000
MAX_OPENING_PLIES = 200
MAX_MOVES_PER_GAME = 1_000
MIN_SHARE = 0.001
MAX_STYLES = 100
MAX_STYLE_WEIGHT = 1_000_000
MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
MAX_MEMORY_GB = 4096
