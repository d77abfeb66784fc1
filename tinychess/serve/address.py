"""The server's address, and links into its page. No heavy module is imported."""

from urllib.parse import urlencode

HOST = "127.0.0.1"
DEFAULT_PORT = 6464


def format_page_url(port: int = DEFAULT_PORT) -> str:
    return f"http://{HOST}:{port}/"


def format_inspection_url(text: str) -> str:
    """A URL that loads `text` in the Look inside view. It is in the fragment, which has no length limit in HTTP."""
    return f"{format_page_url()}#inside?{urlencode({'text': text})}"
