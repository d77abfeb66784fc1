import pytest

from tinychess.models.building import count_built_parameters
from tinychess.models.transformer.settings import TransformerSettings, estimate_cost
from tinychess.tokenizers.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("positions", "learned"),
        ("activation", "swiglu"),
        ("norm", "rms"),
        ("tied", False),
        ("share_squares", True),
        ("biases", "all"),
        ("biases", "no-qkv"),
    ],
)
def test_parameter_counts_match_built_model(key, value):
    settings = TransformerSettings(**{key: value})
    vocabulary = Vocabulary(name="uci", ratings=True)
    cost = estimate_cost(settings, vocabulary)
    assert (cost.parameter_count, cost.embedding_parameter_count) == count_built_parameters(settings, vocabulary)
