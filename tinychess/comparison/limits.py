"""The limit of every size that `compare` accepts. docs/comparing.md lists them."""

MAX_RUNS = 500
MAX_GROUPS = 26  # each has a letter
MAX_SEARCH_DEPTH = 3  # directory levels below an argument
MAX_CURVES = 30
