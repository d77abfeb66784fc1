"""Listens on the loopback interface, and runs the application."""

import errno
import logging
import os
import socket

from flask import Flask
from waitress.server import BaseWSGIServer, create_server

from tinychess.errors import ConfigError
from tinychess.serve.address import HOST

# waitress buffers a whole request before the application can apply its own, lower limit with a clearer message.
_MAX_BUFFERED_BYTES = 16_000_000


def open_listening_socket(port: int) -> socket.socket:
    """`port` 0 selects a free port."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or errno.EIO)
        raise ConfigError(f"Cannot listen on {HOST}:{port}: {reason}. Pass another --port, or 0 for any.") from None


def create_web_server(app: Flask, listening_socket: socket.socket) -> BaseWSGIServer:
    """Its `run` returns on KeyboardInterrupt."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request waits for a thread
    server = create_server(app, sockets=[listening_socket], max_request_body_size=_MAX_BUFFERED_BYTES)
    assert isinstance(server, BaseWSGIServer)
    return server
