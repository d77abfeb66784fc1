"""The one-line warning with which a run gives up a faster path."""

import logging


def describe_error(error: Exception) -> str:
    """Return the first line of the message, without its full stop."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def log_fallback(feature: str, cause: str) -> None:
    logging.getLogger(__name__).warning("Training continues without %s: %s.", feature, cause)
