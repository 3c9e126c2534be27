"""`selfcond serve` as one call."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint
from selfcond.serve.binding import bind, listen, url_of
from selfcond.serve.settings import Settings, check_folder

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
        from selfcond.serve.server import Server
        from selfcond.serve.service import Service

        with Service(*checkpoint.load(), folder, settings) as service:
            listen(listener)
            url = url_of(listener)
            Server(service, lambda: on_ready(service.name, url)).run([listener])
        if failure := service.batcher.failure:
            raise SelfcondError(f"the model failed and could not be started again: {failure}")
