"""The server's socket and its life: HTTP has a thread, and the engine has the main one."""

import contextlib
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import uvicorn

from shardwise.base.errors import Error, describe
from shardwise.tools.server.app import is_loopback, make_app
from shardwise.tools.server.exchange import Exchanges

SECONDS_TO_FINISH = 280  # a little less than the manifest gives a pod
SECONDS_TO_SWITCH = (
    1e-4  # the engine gives up Python's lock at each op, and must get it back sooner than usual
)


def bound(host: str, port: int, api_key: str | None) -> socket.socket:
    """It takes no connection until the model is ready."""
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        if not (api_key or is_loopback(str(address[0]))):
            raise Error(f"others could reach {host!r}; give --api-key, or set SHARDWISE_API_KEY")
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {host}:{port} ({describe(error)}); choose another --host or --port"
        ) from error
    return listener


def serve(exchanges: Exchanges, listener: socket.socket | None, api_key: str | None) -> None:
    """Until a signal, after which the requests under way are finished. Only rank 0 has a `listener`."""
    service = exchanges.service
    config = uvicorn.Config(
        make_app(exchanges, api_key),
        log_level="warning",
        lifespan="off",
        proxy_headers=False,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)

    def listen() -> None:
        try:
            server.run([listener] if listener else None)
        finally:
            service.stop()

    thread = threading.Thread(target=listen, daemon=True)

    def on_signal(*_: Any) -> None:
        server.force_exit, server.should_exit = server.should_exit, True

    with contextlib.ExitStack() as stack:

        def on_ready() -> None:
            stack.enter_context(_handling_signals(on_signal))
            if listener:
                try:
                    listener.listen()
                except OSError as error:
                    raise Error(f"cannot listen ({describe(error)}); choose another --port") from error
                host, port = listener.getsockname()[:2]
                sys.setswitchinterval(SECONDS_TO_SWITCH)
                thread.start()
                address = f"[{host}]" if ":" in host else host
                print(f"Serving {exchanges.name} at http://{address}:{port}/v1", flush=True)

        try:
            service.run(on_ready)
        except Exception:
            if thread.is_alive():  # it goes on to answer 503, so that whatever watches /health learns of it
                print(f"error: {service.fault}", file=sys.stderr, flush=True)
                thread.join()
            raise


@contextlib.contextmanager
def _handling_signals(handler: Any) -> Iterator[None]:
    usual = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, old in usual.items():
            signal.signal(number, old)
