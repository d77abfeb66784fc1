import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from tinychess.api.sweep import sweep
from tinychess.errors import ConfigError
from tinychess.sweep.storage import open_storage, parse_url, redact_passwords, translate_storage_errors
from tinychess.sweep.study import enqueue_trials, open_study

MACHINE_COUNT = 4


@pytest.fixture(params=["sqlite", "postgresql"])
def empty_database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'shared.db'}"
    server_url = os.environ.get("TINYCHESS_TEST_STORAGE")
    if not server_url:
        pytest.skip("TINYCHESS_TEST_STORAGE does not name a database")
    name = f"test_{uuid.uuid4().hex}"
    with sqlalchemy.create_engine(server_url, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(sqlalchemy.text(f"CREATE DATABASE {name}"))
    return sqlalchemy.make_url(server_url).set(database=name).render_as_string(hide_password=False)


@pytest.mark.filterwarnings("ignore:Heartbeat of storage")
def test_machines_that_start_together_enqueue_and_claim_each_trial_once(empty_database_url, tmp_path):
    first_trials = [{"index": index} for index in range(3 * MACHINE_COUNT)]
    barrier = threading.Barrier(MACHINE_COUNT, timeout=120)

    def run_machine(machine_index):
        barrier.wait()
        storage = open_storage(empty_database_url, tmp_path / "unused.db")
        study = open_study(storage, "study")
        barrier.wait()
        enqueue_trials(storage, study, first_trials, f"machine-{machine_index}")
        claimed_indices = []
        for _ in range(3):
            barrier.wait()
            claimed_indices.append(study.ask().suggest_int("index", 0, 1000))
        return claimed_indices, study

    with ThreadPoolExecutor(MACHINE_COUNT) as executor:
        results = list(executor.map(run_machine, range(MACHINE_COUNT)))
    assert sorted(index for indices, _ in results for index in indices) == list(range(len(first_trials)))
    assert len(results[0][1].trials) == len(first_trials)


# Every host is a Unix socket directory that the test owns.
@pytest.mark.parametrize(
    "template",
    [
        "postgresql+psycopg://me:hunter2@/db?host={host}",
        "postgresql+psycopg://me:hun/ter2@/db?host={host}",
        "postgresql+psycopg://me:hun{{ter2}}@/db?host={host}",
        "postgresql+psycopg://me@/db?host={host}&password=hunter2",
        "postgresql+psycopg:/me:hunter2@/db?host={host}",
        "postgresql+nodriver://me:hunter2@/db?host={host}",
        "sqlite://me:hun@ter2@/{host}/study.db",
        "sqlite://me:hunter2/{host}/study.db",
        "me:hunter2",
    ],
)
def test_storage_error_omits_the_password(tmp_path, template):
    with pytest.raises(ConfigError, match="storage") as error:
        sweep(family="transformer", out=tmp_path / "entry", storage=template.format(host=tmp_path))
    stored_text = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "ter2" not in str(error.value) + stored_text


@pytest.mark.parametrize("password", ["a@b", "a@b/c", "a@b?c", "a@b:c"])
def test_password_with_an_unescaped_at_sign_is_refused(password):
    with pytest.raises(ConfigError, match="%40"):
        parse_url(f"postgresql://me:{password}@host/db")


@pytest.mark.parametrize(("encoded_password", "password"), [("a/b", "a/b"), ("a?b#c:d", "a?b#c:d"), ("a%40b", "a@b")])
def test_password_is_parsed_and_redacted(encoded_password, password):
    url = f"postgresql://me:{encoded_password}@host/db"
    assert parse_url(url).password == password
    assert redact_passwords(f"{url} refused {password}", url) == "*** refused ***"
    with pytest.raises(ConfigError, match=r"failed: bad \*\*\*$"), translate_storage_errors(url):
        raise sqlalchemy.exc.OperationalError("", {}, OSError(f"bad {password}"))
