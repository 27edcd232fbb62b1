"""A site's gRPC end: it dials the server, and dials again whenever the line drops."""

import json
import logging
import queue
import secrets
import time
from collections.abc import Iterator
from typing import Any, Protocol

import grpc
from torch import Tensor

from unswayed.core.errors import UnswayedError
from unswayed.deployment import wire
from unswayed.deployment.kits import Kit
from unswayed.deployment.wire import Kind, Malformed

log = logging.getLogger("unswayed.site")

_RETRY_SECONDS = 0.25
_LARGEST_SETUP = 1 << 26
_REFUSALS = ("PERMISSION_DENIED", "ALREADY_EXISTS", "INVALID_ARGUMENT")
_UNTRUSTED = (
    "CERTIFICATE_VERIFY_FAILED",
    "certificate signature",
    "Hostname Verification",
    "Peer name",
)


class Participant(Protocol):
    """What the link needs from a site. `fixed` and `weights` are buffers for it to fill."""

    fixed: Tensor
    weights: Tensor

    def prepare(self, setup: Any) -> None: ...
    def answer(self, round: int) -> Tensor: ...
    def answered(self) -> None: ...


def open_stream(
    kit: Kit, address: str, outgoing: Iterator[bytes], instance: str
) -> tuple[grpc.Channel, Any]:
    credentials = grpc.ssl_channel_credentials(kit.authority, kit.key, kit.certificate)
    options = [*wire.KEEPALIVE, ("grpc.use_local_subchannel_pool", 1)]
    channel = grpc.secure_channel(address, credentials, options)
    return channel, channel.stream_stream(wire.METHOD)(
        outgoing, metadata=[(wire.INSTANCE, instance)]
    )


def take_part(kit: Kit, address: str, site: Participant, patience: float) -> None:
    """Answer rounds until the final model has arrived in `site.weights`."""
    instance, give_up, waiting = secrets.token_hex(8), time.monotonic() + patience, False
    while True:
        outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        outgoing = (frame for message in iter(outbox.get, None) for frame in message)
        channel, incoming = open_stream(kit, address, outgoing, instance)
        reached = False
        try:
            first = wire.next_frame(incoming)
            reached, waiting = True, False
            log.info("Connected to %s as %s", address, kit.name)
            return _converse(first, incoming, outbox, site)
        except Malformed as fault:
            raise UnswayedError(
                f"The server's messages do not fit this site ({fault}). "
                "Use the same model and the same release of unswayed as the server."
            ) from fault
        except (grpc.RpcError, EOFError) as error:
            if isinstance(error, grpc.RpcError):
                _raise_if_refused(error, address)
            give_up = time.monotonic() + patience if reached else give_up
            if time.monotonic() > give_up:
                raise UnswayedError(
                    f"No server answered at {address} for {patience:g} s. Check --server and that "
                    "the server is running with this federation's kit, or raise --wait."
                ) from error
        finally:
            outbox.put(None)
            channel.close()
        if not waiting:
            log.info("Waiting for the server at %s", address)
        waiting = True
        time.sleep(_RETRY_SECONDS)


def _raise_if_refused(error: Any, address: str) -> None:
    details = error.details() or ""
    if error.code().name in _REFUSALS:
        raise UnswayedError(f"The server refused this site: {details[:200]!r}.") from error
    if any(sign in details for sign in _UNTRUSTED):
        raise UnswayedError(
            f"The server at {address} is not the one that this kit trusts. Use a kit from its own "
            "`unswayed certs`, and dial a name that was given there with --server."
        ) from error


def _converse(first: wire.Frame, incoming: Iterator[bytes], outbox: Any, site: Participant) -> None:
    def read(frame: wire.Frame, kinds: tuple[Kind, ...], into: memoryview) -> None:
        if frame.kind not in kinds:
            raise Malformed("a message out of turn")
        for place, piece in wire.chunks(frame, incoming, len(into)):
            into[place] = piece

    setup = bytearray(min(first.total, _LARGEST_SETUP))
    read(first, (Kind.SETUP,), memoryview(setup))
    try:
        described = json.loads(setup)
    except ValueError as error:
        raise Malformed("unreadable settings") from error
    site.prepare(described)
    read(wire.next_frame(incoming), (Kind.FIXED,), wire.bytes_of(site.fixed))
    while True:
        frame = wire.next_frame(incoming)
        read(frame, (Kind.MODEL, Kind.FINAL), wire.bytes_of(site.weights))
        if frame.kind is Kind.FINAL:
            return
        outbox.put(wire.encode(Kind.UPDATE, frame.round, wire.bytes_of(site.answer(frame.round))))
        site.answered()
