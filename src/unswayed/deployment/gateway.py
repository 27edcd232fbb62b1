"""The server's gRPC end: it admits sites by certificate, and carries their rounds."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from unswayed.core.errors import UnswayedError
from unswayed.deployment import kits, wire
from unswayed.deployment.collector import Collector, Disconnected, Seat
from unswayed.deployment.wire import Kind, Malformed

log = logging.getLogger("unswayed.server")

_REMEMBERED_INSTANCES = 16
_SPARE_THREADS = 16


class Gateway:
    """Listens from construction until `close`.

    Args:
        setup: Gives the SETUP message for the site with this number.
        fixed: The FIXED message.
    """

    def __init__(
        self,
        kit: kits.Kit,
        host: str,
        port: int,
        collector: Collector,
        setup: Callable[[int], bytes],
        fixed: memoryview,
    ) -> None:
        self.kit, self.collector, self.setup, self.fixed = kit, collector, setup, fixed
        self.lock = threading.Lock()
        self.roster_time = self._roster_time()
        self.certificates: dict[str, str] = {}
        self.instances = {s.name: deque[str](maxlen=_REMEMBERED_INSTANCES) for s in collector.seats}
        options = [
            *wire.KEEPALIVE,
            ("grpc.so_reuseport", 0),  # Or a second server could silently share the port.
            ("grpc.max_concurrent_streams", 2),
            ("grpc.compression_enabled_algorithms_bitset", 1),  # None, so no message can inflate.
            # A fixed window bounds what a site can make the server buffer.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 4 * wire.CHUNK),
        ]
        threads = 2 * len(collector.seats) + _SPARE_THREADS
        self.server = grpc.server(
            ThreadPoolExecutor(threads), options=options, maximum_concurrent_rpcs=threads
        )
        service, method = wire.METHOD[1:].split("/")
        handlers = {method: grpc.stream_stream_rpc_method_handler(self._serve)}
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )
        credentials = grpc.ssl_server_credentials([(kit.key, kit.certificate)], kit.authority, True)
        address = f"[{host}]" if ":" in host else host
        try:
            self.port = self.server.add_secure_port(f"{address}:{port}", credentials)
        except RuntimeError as error:
            raise UnswayedError(
                f"Cannot listen on {address}:{port}. Check --host, or choose a --port that is free."
            ) from error
        self.server.start()

    def close(self) -> None:
        self.server.stop(grace=0).wait()

    def enforce_roster(self) -> None:
        """Cut off any site that has been revoked since it connected."""
        with self.lock:
            if (changed := self._roster_time()) == self.roster_time:
                return
            try:
                self.kit, self.roster_time = kits.read_kit(self.kit.folder, "server"), changed
            except UnswayedError:  # The operator may still be copying it.
                return
            for seat in self.collector.seats:
                if self.kit.roster.get(seat.name) != self.certificates.get(seat.name):
                    self._evict(seat, "revoked")

    def _roster_time(self) -> tuple[int, int] | None:
        path = self.kit.folder / kits.DESCRIPTION
        return ((stat := path.stat()).st_mtime_ns, stat.st_size) if path.exists() else None

    def _evict(self, seat: Seat, reason: str) -> None:
        holder: Any = seat.holder
        if holder is not None:
            log.info("%s was cut off: %s", seat.name, reason)
            self.collector.leave(seat, holder, reason)
            holder.cancel()

    def _admit(self, context: grpc.ServicerContext) -> int:
        """Seat a caller. The newest process with a certificate wins, so a restart always works."""
        self.enforce_roster()
        certificate = kits.fingerprint(next(iter(context.auth_context()["x509_pem_cert"])))
        instance = str(dict(context.invocation_metadata()).get(wire.INSTANCE))[:64]
        with self.lock:
            known = [self.kit.roster.get(seat.name) for seat in self.collector.seats]
            if certificate not in known:
                context.abort(
                    grpc.StatusCode.PERMISSION_DENIED,
                    "this certificate is revoked, or was added after the server started",
                )
            number = known.index(certificate)
            seat = self.collector.seats[number]
            instances = self.instances[seat.name]
            if instance not in instances:
                instances.append(instance)
            elif instance != instances[-1] and seat.holder is not None:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "a newer process is using this kit")
            self._evict(seat, "a second connection")
            self.certificates[seat.name] = certificate
            self.collector.take_seat(seat, context)
        log.info("%s connected", seat.name)
        return number

    def _serve(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        number = self._admit(context)
        collector, seat = self.collector, self.collector.seats[number]
        if not context.add_callback(lambda: collector.leave(seat, context)):
            collector.leave(seat, context)
        try:
            yield from wire.encode(Kind.SETUP, 0, self.setup(number))
            yield from wire.encode(Kind.FIXED, 0, self.fixed)
            while True:
                task = collector.next_task(seat, context)
                yield from wire.encode(task.kind, task.round, task.weights)
                if task.kind is Kind.FINAL:
                    next(frames, None)  # The site hangs up once it has all of it.
                    return
                first = wire.next_frame(frames)
                if (first.kind, first.round) != (Kind.UPDATE, task.round):
                    raise Malformed("stale or duplicate reply")
                for place, piece in wire.chunks(first, frames, len(seat.row)):
                    collector.store(seat, context, task, place, piece)
        except Malformed as fault:
            collector.leave(seat, context, str(fault))
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(fault))
        except (Disconnected, EOFError, grpc.RpcError):
            collector.leave(seat, context)
