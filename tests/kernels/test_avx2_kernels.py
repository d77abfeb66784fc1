import os
import subprocess
import sys
from pathlib import Path

import pytest

from tinychess.utils.jit import has_cpu_feature

AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2"}
KERNEL_TESTS = [
    "kernels/test_packed_attention.py::test_kernel_attention_matches_plain_torch",
    "models/board/test_board_training.py::test_board_kernels_match_plain_torch",
    "models/test_transformer_training.py::test_transformer_kernels_match_plain_torch",
    "rules/test_rules.py::test_perft_matches_published_counts",
]


def test_kernels_are_correct_when_compiled_for_avx2():
    if not has_cpu_feature("avx512f"):
        pytest.skip("the other tests already run without AVX-512")
    command = [sys.executable, "-m", "pytest", "-q", *KERNEL_TESTS, "-k", "not bf16"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | AVX2_ENVIRONMENT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
