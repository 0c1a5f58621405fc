"""The socket, and the loop that serves on it."""

import logging
import socket

import uvicorn
from fastapi import FastAPI

from rlprm.client import LOOPBACK
from rlprm.errors import UserError

logger = logging.getLogger(__name__)


def bind(host: str, port: int, has_token: bool) -> tuple[socket.socket, str]:
    """A socket and its URL. It is bound before the model loads, so that a port in use is found at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
    if host not in LOOPBACK and not has_token:
        logger.warning("Anyone who can reach this port can read the knowledge base through it. Set RLPRM_TOKEN.")
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def run_server(app: FastAPI, listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10)).run([listener])
