"""The disk cache of compiled functions, on a small package that is edited between imports."""

import importlib
import sys

import pytest

from tinychess.utils.jit_cache import CacheMiss, forbid_compilation

SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 1\n",
    "unrelated": "UNUSED = 1\n",
    "derived": "from . import constants\nSCALED_OFFSET = 10 * constants.OFFSET\n",
    "inner": "from tinychess.utils.jit import jit_inner\n@jit_inner\ndef scale_value(x):\n    return 2 * x\n",
    "outer": (
        "from tinychess.utils.jit import jit\n"
        "from sample.derived import SCALED_OFFSET\n"
        "from sample.inner import scale_value\n"
        "@jit\ndef compute_value(x):\n    return scale_value(x) + SCALED_OFFSET\n"
    ),
}


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def package_directory(tmp_path, monkeypatch):
    directory = tmp_path / "sample"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("TINYCHESS_CACHE", str(tmp_path / "cache"))
    yield directory
    unload_package()


def import_function():
    unload_package()
    return importlib.import_module("sample.outer").compute_value


def test_editing_an_imported_constant_or_function_recompiles(package_directory):
    assert import_function()(3) == 16
    (package_directory / "constants.py").write_text("OFFSET = 2\n")
    assert import_function()(3) == 26
    (package_directory / "inner.py").write_text(SOURCES["inner"].replace("2 * x", "3 * x"))
    assert import_function()(3) == 29


def test_editing_an_unrelated_module_keeps_the_cache(package_directory):
    with pytest.raises(CacheMiss), forbid_compilation():
        import_function()(3)
    import_function()(3)
    (package_directory / "unrelated.py").write_text("UNUSED = 2\n")
    with forbid_compilation():
        assert import_function()(3) == 16


def test_an_edit_after_import_does_not_store_old_code_under_the_new_key(package_directory):
    function = import_function()
    (package_directory / "constants.py").write_text("OFFSET = 2\n")
    assert function(3) == 16
    assert import_function()(3) == 26


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:-100], lambda content: content[:999] + b"\xff\x01" + content[1001:]],
)
def test_a_corrupt_file_is_rebuilt(corrupt, tmp_path):
    import_function()(3)
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(CacheMiss), forbid_compilation():
        import_function()(3)
    assert import_function()(3) == 16
    with forbid_compilation():
        assert import_function()(3) == 16


def test_an_unwritable_cache_directory_is_not_an_error(tmp_path):
    (tmp_path / "cache").write_text("a file, so no directory can be created here")
    assert import_function()(3) == 16


def test_a_full_disk_is_not_an_error(tmp_path, monkeypatch):
    def fail_write(path, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", fail_write)
    assert import_function()(3) == 16
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
