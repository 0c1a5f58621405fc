"""The processes of one job: joining them, working on the first, and ending them all when one fails."""

import json
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from rlprm.errors import StoppedError, UserError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_GRACE_SECONDS = 5
"""For a rank that meets the same fault to report it in its own way."""
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}  # a machine that vanishes is noticed in 45 s
_LONGEST_MESSAGE = 2**16

Result = TypeVar("Result")


def under_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"


def start_deepspeed_on_cpu() -> None:
    """accelerate starts DeepSpeed's backend only where there is a GPU."""
    if under_deepspeed() and not torch.cuda.is_available():
        import deepspeed

        deepspeed.init_distributed("gloo")


def suit_deepspeed_to_device(args: Any) -> None:
    """With offload, DeepSpeed compiles an optimiser of its own. That is an AdamW, and is meant for GPUs' hosts."""
    if args.deepspeed_plugin and (args.use_cpu or "adamw" not in str(args.optim).lower()):
        args.deepspeed_plugin.deepspeed_config.setdefault("zero_force_ds_cpu_optimizer", False)


def join_ranks() -> PartialState:
    start_deepspeed_on_cpu()
    return PartialState(cpu=not torch.cuda.is_available())


def on_main(work: Callable[[], Result]) -> Result:
    """The first rank does the work, and its result or its refusal reaches every rank."""
    outcome: Any = None
    if PartialState().is_main_process:
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


@contextmanager
def watching_other_ranks() -> Iterator[None]:
    """A launcher stops only its own machine's ranks, and the others would wait in a collective call until it timed out.

    So each rank holds a connection to the first, which the kernel closes however the rank dies.
    """
    ranks = PartialState()
    if ranks.num_processes == 1:
        yield
        return
    watchdog = _Watchdog(_connect(ranks.process_index, ranks.num_processes))
    try:
        yield
    except StoppedError:
        watchdog.tell("")
        raise
    except BaseException as error:
        # A broken collective call is often only the echo of another rank's fault.
        if watchdog.alarmed.wait(1):
            watchdog.announce()
        else:
            watchdog.tell(f"rank {ranks.process_index} stopped: {type(error).__name__}: {str(error)[:2000]}")
        raise
    else:
        watchdog.tell("")
    finally:
        watchdog.finished = True


class _Watchdog:
    def __init__(self, peers: dict[int, socket.socket]) -> None:
        self._peers, self._cause = peers, ""
        self.alarmed, self.finished = threading.Event(), False
        for rank, peer in peers.items():
            threading.Thread(target=self._watch, args=(rank, peer), daemon=True).start()

    def tell(self, cause: str) -> None:
        """With no cause, that this rank has finished."""
        for peer in self._peers.values():
            with suppress(OSError):
                _send(peer, cause)

    def announce(self) -> None:
        print(f"Stopping, because {self._cause}", file=sys.stderr, flush=True)

    def _watch(self, rank: int, peer: socket.socket) -> None:
        cause = _receive(peer)
        if cause == "" or self.alarmed.is_set():
            return
        self._cause = cause or f"rank {rank} vanished: it was killed, perhaps for its memory, or its machine is gone."
        self.alarmed.set()
        self.tell(self._cause)
        time.sleep(_GRACE_SECONDS)
        if not self.finished:
            self.announce()
            os._exit(1)  # the main thread may be deep in a collective call


def _connect(rank: int, size: int) -> dict[int, socket.socket]:
    """By rank: every other for the first, and the first for every other."""
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    peers: dict[int, socket.socket] = {}
    listener = _listen(host, size) if rank == 0 else None
    port, secret = broadcast_object_list([listener and listener.getsockname()[1], secrets.token_hex(16)])
    try:
        if listener:
            with listener:
                while len(peers) < size - 1:
                    peer, _ = listener.accept()
                    peer.settimeout(_CONNECT_SECONDS)
                    given, _, number = (_receive(peer) or "").partition(" ")
                    if secrets.compare_digest(given.encode(errors="replace"), secret.encode()):
                        peers[int(number)] = peer
        else:
            peers[0] = socket.create_connection((host, port), _CONNECT_SECONDS)
            _send(peers[0], f"{secret} {rank}")
    except OSError as error:
        logger.warning("Not every rank can reach the first (%s), so a failure may be noticed late.", error)
    for peer in peers.values():
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
    return peers


def _listen(host: str, size: int) -> socket.socket:
    """A machine's own name often resolves to loopback on that machine alone, so several machines need every address."""
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(size) or host in ("127.0.0.1", "localhost", "::1")
    family, *_ = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server((host if is_local else "", 0), family=family, backlog=size)
    listener.settimeout(_CONNECT_SECONDS)
    return listener


def _send(peer: socket.socket, text: str) -> None:
    peer.sendall(json.dumps(text).encode() + b"\n")


def _receive(peer: socket.socket) -> str | None:
    """None if the connection ends first."""
    with suppress(OSError, ValueError), peer.makefile("rb", buffering=0) as stream:
        return str(json.loads(stream.readline(_LONGEST_MESSAGE)))
    return None
