"""What the operator sets in the environment."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError, check_choice, check_whole

FOLDER = "SELFCOND_EXPERTS"
KEY = "selfcond"  # in vLLM's additional_config


@dataclass(frozen=True)
class Settings:
    """They travel in vLLM's config, which reaches every worker and is part of the compile cache's key."""

    sites: str | None = None  # globs over the sites to hook; None is all
    units: int | None = None  # room for forced units, summed over the distinct conditions in a batch
    any_model: bool = False
    version: str = ""  # of selfcond, so that an upgrade compiles anew

    @classmethod
    def from_environment(cls, version: str) -> "Settings":
        given = os.environ.get("SELFCOND_UNITS")
        units: Any = int(given) if given and given.isdecimal() else given or None
        if units is not None:
            check_whole("SELFCOND_UNITS", units, 1, 2**30)
        any_model = os.environ.get("SELFCOND_ANY_MODEL") or "0"
        check_choice("SELFCOND_ANY_MODEL", any_model, ("0", "1"))
        return cls(os.environ.get("SELFCOND_SITES") or None, units, any_model == "1", version)

    @classmethod
    def of(cls, config: Any) -> "Settings":
        if KEY not in config.additional_config:
            raise SelfcondError("selfcond did not see this engine's config made; make it with EngineArgs")
        return cls(**config.additional_config[KEY])


def experts_folder() -> Path:
    given = os.environ[FOLDER]
    if not (given and (folder := Path(given).expanduser().absolute()).is_dir()):
        raise SelfcondError(f"{FOLDER} is {given!r}, which is no folder; name the one that holds your tables")
    return folder
