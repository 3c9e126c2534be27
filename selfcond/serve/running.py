"""`selfcond serve`: from a named model to a listening server."""

import socket
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from selfcond.errors import SelfcondError, check_whole
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint
from selfcond.serve.settings import KEY_VARIABLE, Settings, check_folder, is_loopback


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Bound but not listening: until the model is ready, clients are refused rather than kept waiting."""
    check_whole("the port", port, 0, 65535)
    if settings.api_key is None and not is_loopback(host):
        raise SelfcondError(
            f"serving on {host!r} would let other machines in; set {KEY_VARIABLE}, or leave --host out"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio then sets NODELAY
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1" if host.lower() == "localhost" else host, port))
    except OSError as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> None:
    """Two servers that load at the same time can both bind a port; only this call tells the slower one."""
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _unusable(host, port, error) from None


def _unusable(host: str, port: int, error: OSError) -> SelfcondError:
    cause = f"cannot serve on {host} port {port}: {error.strerror}"
    return SelfcondError(f"{cause}; choose another --host or --port")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


NEEDS = ("fastapi", "uvicorn", "prometheus_client")


def serve(
    checkpoint: Checkpoint,
    experts: PathLike,
    settings: Settings | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    on_ready: Callable[[str, str], object] = lambda name, url: None,
) -> None:
    """Serve OpenAI's API until SIGINT or SIGTERM, and then let the requests under way finish.

    Args:
        checkpoint: the model, which loads once the folder and the address have been checked.
        experts: a folder of tables and saved conditions.
        settings: the limits, the API key and the served name.
        host: any but a loopback address needs an API key.
        port: 0 picks a free one.
        on_ready: hears the served name and the URL, once requests are taken.

    Example:
        serve(Checkpoint("openai-community/gpt2"), "experts", port=8000)
    """
    folder, settings = check_folder(Path(experts)), settings or Settings()
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        raise SelfcondError(f"serving needs {missing[0]}; install selfcond with the extra `serve`")
    with bind(host, port, settings) as listener:
        from selfcond.serve.app import Server
        from selfcond.serve.service import Service

        with Service(*checkpoint.load(), folder, settings) as service:
            listen(listener)
            url = url_of(listener)
            Server(service, lambda: on_ready(service.name, url)).run([listener])
        if failure := service.batcher.failure:
            raise SelfcondError(f"the model failed and could not be started again: {failure}")
