"""The database that holds a study: its URL, its errors, and the operations that must be atomic across machines."""

import json
import random
import sqlite3
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

import sqlalchemy
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.storages import RDBStorage
from optuna.storages._rdb.models import StudyModel, StudySystemAttributeModel, TrialModel
from optuna.trial import TrialState
from sqlalchemy.exc import ArgumentError, IntegrityError, SQLAlchemyError

from tinychess.errors import ConfigError
from tinychess.utils.config import require

_HEARTBEAT_SECONDS = 15
_GRACE_PERIOD_SECONDS = 120
_SQLITE_TIMEOUT_SECONDS = 60
_SCHEMA_ATTEMPTS = 20
_MALFORMED_URL_MESSAGE = (
    "--storage is not a valid database URL. Write it as postgresql+psycopg://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with %40 for every other @."
)


def parse_url(text: str) -> sqlalchemy.URL:
    """Parse `--storage`. No error quotes it, because any part of a malformed URL may be its password."""
    try:
        url = sqlalchemy.make_url(text)
    except (ArgumentError, ValueError):
        raise ConfigError(_MALFORMED_URL_MESSAGE) from None
    # SQLAlchemy ends a password at its first @, and would report the remainder as a host or a database.
    credentials, separator, _ = text.partition("://")[2].rpartition("@")
    if separator and not credentials.startswith("/"):
        parsed_credentials = ":".join(part for part in (url.username, url.password) if part is not None)
        require(unquote(credentials) == parsed_credentials, _MALFORMED_URL_MESSAGE)
    is_in_memory = url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:")
    require(not is_in_memory, "--storage must name a file for SQLite: workers cannot share an in-memory database.")
    return url


def redact_passwords(message: str, url_text: str | None) -> str:
    """Replace the passwords of `url_text`, decoded or percent-encoded, in `message`."""
    if not url_text:
        return message
    url = parse_url(url_text)
    passwords = [url.password] if url.password else []
    for key, values in url.normalized_query.items():
        if "pass" in key.lower() or key.lower() == "pwd":
            passwords += values
    secrets = {url_text, *passwords, *(quote(password, safe="") for password in passwords)}
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    return message


def _get_driver_message(error: Exception) -> str:
    return str(getattr(error, "orig", None) or getattr(error.__cause__, "orig", None) or error)


def _create_storage_error(error: Exception, url_text: str | None) -> ConfigError:
    first_line = redact_passwords(_get_driver_message(error), url_text).partition("\n")[0]
    return ConfigError(f"The study's storage failed: {first_line}")


@contextmanager
def translate_storage_errors(url_text: str | None) -> Iterator[None]:
    """Report a database's failure as one line, without the password of `url_text`."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise _create_storage_error(error, url_text) from None


class StudyStorage(RDBStorage):
    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        """Claim an enqueued trial with one conditional UPDATE. optuna relies on FOR UPDATE, which SQLite lacks."""
        if state != TrialState.RUNNING:
            return super().set_trial_state_values(trial_id, state, values)
        claim = (
            sqlalchemy.update(TrialModel)
            .where(TrialModel.trial_id == trial_id, TrialModel.state == TrialState.WAITING)
            .values(state=state, datetime_start=datetime.now())
        )
        with self.engine.begin() as connection:
            return connection.execute(claim).rowcount == 1

    def claim_task(self, study_name: str, task: str, claimant: str) -> bool:
        """Return whether `claimant` was the first to claim `task`. A unique constraint decides between machines."""
        attribute = StudySystemAttributeModel
        study_id = sqlalchemy.select(StudyModel.study_id).where(StudyModel.study_name == study_name).scalar_subquery()
        insert = sqlalchemy.insert(attribute).values(study_id=study_id, key=task, value_json=json.dumps(claimant))
        with suppress(IntegrityError), self.engine.begin() as connection:
            connection.execute(insert)
        return self.get_study_system_attrs(self.get_study_id_from_name(study_name))[task] == claimant


def _get_engine_arguments(url_text: str | None, database_path: Path) -> tuple[str, dict[str, object]]:
    if not url_text:
        # The path bypasses the URL, where SQLAlchemy's versions disagree on how to escape % and ?.
        connect = partial(sqlite3.connect, database_path, timeout=_SQLITE_TIMEOUT_SECONDS, check_same_thread=False)
        return "sqlite:///study.db", {"creator": connect}
    is_sqlite = parse_url(url_text).get_backend_name() == "sqlite"
    options: dict[str, object] = (
        {"connect_args": {"timeout": _SQLITE_TIMEOUT_SECONDS}} if is_sqlite else {"pool_pre_ping": True}
    )
    return url_text.replace("{", "{{").replace("}", "}}"), options  # optuna applies str.format to a URL


def open_storage(url_text: str | None, database_path: Path) -> StudyStorage:
    """Open the database at `url_text`, or without one the SQLite file `database_path`."""
    url, options = _get_engine_arguments(url_text, database_path)
    warnings.filterwarnings("ignore", category=ExperimentalWarning)
    attempt_count = 0
    while True:
        attempt_count += 1
        try:
            return StudyStorage(url, options, heartbeat_interval=_HEARTBEAT_SECONDS, grace_period=_GRACE_PERIOD_SECONDS)
        except ImportError as error:
            raise ConfigError(
                f"--storage needs a database driver ({error.__cause__ or error}). For PostgreSQL, install the "
                "`postgres` extra and write postgresql+psycopg://..."
            ) from None
        except Exception as error:  # drivers report bad options as TypeError, ValueError and their own types
            # Machines that start together create the tables of an empty database at the same time.
            is_race = isinstance(error, IntegrityError) or "already exists" in _get_driver_message(error)
            if not is_race or attempt_count == _SCHEMA_ATTEMPTS:
                raise _create_storage_error(error, url_text) from None
            time.sleep(random.SystemRandom().uniform(0.1, 0.5))
