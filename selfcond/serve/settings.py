"""What the operator decides: limits, the API key and the served name. It imports nothing heavy."""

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
    name: str | None = None  # of the model in the API; by default the name it was loaded by
    api_key: str | None = field(default_factory=key_from_environment, repr=False)
    any_model: bool = False  # accept tables made on another model with the same layers
    weights: str = "exact"  # or "int8", on a CPU
    max_rows: int | None = None  # of the batch
    max_queue: int = 256  # rows that may wait for the batch
    max_tokens: int = 2048  # new tokens of a row
    max_context: int | None = None  # prompt and new tokens of a row; by default the model's limit
    cache_tokens: int | None = None  # of all rows together
    max_body: int = 1_000_000  # bytes
    drain_seconds: int = 30
    stall_seconds: int = 30  # for which a client may leave its reply unread
    chat_template_kwargs: dict[str, Any] | None = None  # variables for every chat; a request's own win

    def __post_init__(self) -> None:
        always = {"max_queue": 0, "max_tokens": 1, "max_body": 1, "drain_seconds": 0, "stall_seconds": 1}
        for name, least in always.items():
            check_whole(name, getattr(self, name), least)
        for name, least in {"max_rows": 1, "max_context": 3, "cache_tokens": 2}.items():
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), least)
        key = self.api_key
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
            raise SelfcondError("the API key is empty or unfit for a header; use ASCII text without spaces")


def check_folder(folder: Path) -> Path:
    if not (folder := folder.expanduser()).is_dir():
        raise SelfcondError(f"{folder} is not a folder; give the folder that holds the tables of experts")
    return folder.absolute()


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """No name is looked up: one that points here now may point elsewhere later."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
