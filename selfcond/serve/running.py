"""The `selfcond serve` command: `serve_checkpoint` binds a port, loads the model and runs the server."""

import socket
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from selfcond.errors import SelfcondError, check_whole
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint
from selfcond.serve.settings import KEY_VARIABLE, Settings, check_folder, is_loopback

REQUIRED_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Bind a socket without listening, so that clients are refused and not kept waiting during loading."""
    check_whole("the port", port, 0, 65535)
    if settings.api_key is None and not is_loopback(host):
        raise SelfcondError(
            f"serving on {host!r} would let other machines use the model without an API key; set "
            f"{KEY_VARIABLE}, or leave --host out"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY only on sockets that name this protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1" if host.lower() == "localhost" else host, port))
    except OSError as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> None:
    """Start listening. Two servers that load at the same time can both bind a port, and one fails here."""
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _unusable(host, port, error) from None


def _unusable(host: str, port: int, error: OSError) -> SelfcondError:
    cause = f"cannot serve on {host} port {port}: {error.strerror}"
    return SelfcondError(f"{cause}; choose another --host or --port")


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_checkpoint(
    checkpoint: Checkpoint,
    experts: PathLike,
    settings: Settings | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    on_ready: Callable[[str, str], object] = lambda name, url: None,
) -> None:
    """Serve OpenAI's API until SIGINT or SIGTERM, and then let the running requests finish.

    Args:
        checkpoint: The model. It is loaded after the folder and the address have been checked.
        experts: A folder of tables and saved conditions.
        settings: The limits, the API key and the served name.
        host: The address to listen on. Any address but a loopback one needs an API key.
        port: The port to listen on. 0 picks a free one.
        on_ready: It is called with the served name and the URL, once the server accepts requests.

    Example:
        selfcond.serve_checkpoint(selfcond.Checkpoint("openai-community/gpt2"), "experts", port=8000)
    """
    folder, settings = check_folder(Path(experts)), settings or Settings()
    if missing := [name for name in REQUIRED_PACKAGES if find_spec(name) is None]:
        raise SelfcondError(f"serving needs {missing[0]}; install selfcond with the extra `serve`")
    with bind(host, port, settings) as listener:
        from selfcond.serve.app import Server
        from selfcond.serve.service import Service

        with Service(*checkpoint.load(), folder, settings) as service:
            _listen(listener)

            def ready() -> None:
                on_ready(service.name, _url_of(listener))
                service.catalog.check_folder()

            Server(service, ready).run([listener])
        if failure := service.batcher.failure:
            raise SelfcondError(f"the model failed and could not be started again: {failure}")


serve = serve_checkpoint  # This is its released name. At the top level, `serve` is the package.
