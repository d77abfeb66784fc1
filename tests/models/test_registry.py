"""Registering a family, and the settings that belong to only one."""

import pytest
from family_support import register_window_family

from tinychess.api.train import train
from tinychess.errors import ConfigError
from tinychess.models import registry


@pytest.mark.parametrize(
    ("registration", "cause"),
    [
        ("window", "takes name=package"),
        ("board=window_family", "repeats the family name 'board'"),
        ("window=missing_package", "Cannot import the window family from missing_package"),
        ("other=window_family", "defines the family 'window'"),
    ],
)
def test_invalid_registration_is_refused(monkeypatch, registration, cause):
    monkeypatch.setenv(registry.FAMILIES_VARIABLE, registration)
    with pytest.raises(ConfigError, match=cause):
        registry.list_families()


def test_unregistered_family_is_unknown():
    with pytest.raises(ConfigError, match="Unknown family 'window'"):
        registry.get_family("window")


def test_sections_are_parsed_without_the_keys_of_other_families(monkeypatch):
    register_window_family(monkeypatch)
    loss_table = {"label_smoothing": 0.1, "legality": 0.25, "end_token": False}
    loss = registry.parse_family_sections({"model": {"family": "window"}, "loss": loss_table})["loss"]
    assert loss.label_smoothing == 0.1
    assert not hasattr(loss, "legality")
    with pytest.raises(ConfigError, match=r"Did you mean loss\.label_smoothing"):
        registry.parse_family_sections({"model": {"family": "window"}, "loss": {"label_smothing": 0.1}})


@pytest.mark.parametrize(
    ("preset", "settings", "cause"),
    [
        ("board", {"loss.label_smoothing": 0.1}, "only the window family uses it"),
        ("window", {"optimizer.table_lr": 0.1}, "only the board family uses it"),
        ("window", {"data.labelled": 0.1, "data.human": 0.5}, "The window family does not support data.labelled"),
    ],
)
def test_setting_of_another_family_is_refused(monkeypatch, tmp_path, preset, settings, cause):
    register_window_family(monkeypatch)
    with pytest.raises(ConfigError, match=cause):
        train(preset, steps=1, out=tmp_path / "run", settings=settings)
