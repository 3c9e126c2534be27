"""The server's options: `Settings` holds its limits, API key and served name. This needs no torch."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError, check_whole

KEY_VARIABLE = "SELFCOND_API_KEY"


def key_from_environment() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


@dataclass(frozen=True)
class Settings:
    """The options of `selfcond serve`, which are checked when they are created.

    Example:
        selfcond.Settings(name="gpt2", max_rows=32, max_tokens=256)
    """

    name: str | None = None  # The model's name in the API. By default it is the name that was loaded.
    api_key: str | None = field(default_factory=key_from_environment, repr=False)
    any_model: bool = False  # Accept tables that were made on another model with the same layers.
    weights: str = "exact"  # On a CPU, this can also be "int8".
    max_rows: int | None = None  # The most rows in the batch.
    max_queue: int = 256  # The most rows that wait to join the batch.
    max_tokens: int = 2048  # The most new tokens in a row.
    max_context: int | None = None  # The most tokens in a row, prompt included. By default the model's limit.
    cache_tokens: int | None = None  # The size of the key/value cache, for all rows together.
    max_body: int = 1_000_000  # The largest request body, in bytes.
    drain_seconds: int = 30  # The time that running requests get to finish at shutdown.
    stall_seconds: int = 30  # The time for which a client may leave its reply unread.
    # Variables for the chat template. A request's own values override them.
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        always = {"max_queue": 0, "max_tokens": 1, "max_body": 1, "drain_seconds": 0, "stall_seconds": 1}
        for name, least in always.items():
            check_whole(name, getattr(self, name), least)
        for name, least in {"max_rows": 1, "max_context": 3, "cache_tokens": 2}.items():
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), least)
        key = self.api_key
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
            raise SelfcondError(
                "the API key is empty or cannot be sent in an HTTP header; use ASCII text without spaces"
            )


def check_folder(folder: Path) -> Path:
    if not (folder := folder.expanduser()).is_dir():
        raise SelfcondError(f"{folder} is not a folder; give the folder that holds the tables of experts")
    return folder.absolute()


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether the host is this machine. Names are not resolved, because a DNS answer can change later."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
