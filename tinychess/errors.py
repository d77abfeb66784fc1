"""Errors that a user can fix. The command line prints each as one line and exits with status 1."""


class TinychessError(ValueError):
    """The base class. A message says where the error is, what is wrong, and what to do."""


class ConfigError(TinychessError):
    """A flag, preset or search space is invalid."""


class DataError(TinychessError):
    """Games cannot be read, or there are none."""


class FormatError(TinychessError):
    """A stored file or directory is damaged, of another format, or from a later release."""


class BusyError(TinychessError):
    """Another command is using the directory."""


class EntryError(TinychessError):
    """A model cannot be loaded, packaged or entered."""


class DivergedError(TinychessError):
    """The training loss stopped being finite."""


class WriteError(TinychessError):
    """An output cannot be written: the disk is full, or the path is not writable."""


class HubError(TinychessError):
    """A request to the Hugging Face Hub failed."""


class HubNotFoundError(HubError):
    """The Hub has no such repository, revision or file, or hides it from this user."""
