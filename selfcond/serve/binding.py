"""The server's socket, which is taken before the model is loaded so that a wrong address fails at once."""

import socket

from selfcond.errors import SelfcondError, check_whole
from selfcond.serve.settings import KEY_VARIABLE, Settings, is_loopback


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
