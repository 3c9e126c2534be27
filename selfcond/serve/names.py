"""The models that the server offers: the plain one, and SERVED:NAME for each condition that needs no k."""

from contextlib import suppress
from pathlib import PurePath
from typing import Any

from selfcond.conditions.recipe import Recipe, Setting
from selfcond.serve.errors import ApiError
from selfcond.steering.catalog import Catalog
from selfcond.steering.errors import UnreadableFolder


class Names:
    def __init__(self, served: str, catalog: Catalog) -> None:
        self.served, self.catalog = served, catalog

    def concept(self, model: str | None) -> str | None:
        """What a model's name holds after the colon. Either part may have colons of its own."""
        accepted = self.served, PurePath(self.served).name
        if model is None or model in accepted:
            return None
        for name in accepted:
            if model.startswith(f"{name}:") and (concept := model[len(name) + 1 :]):
                return concept
        raise self.unknown(model)

    def full(self, model: str | None) -> str:
        return f"{self.served}:{concept}" if (concept := self.concept(model)) else self.served

    def recipes(self, model: str | None, condition: tuple[Recipe, ...]) -> tuple[Recipe, ...]:
        if (concept := self.concept(model)) and condition:
            message = f"the model {model!r} names a condition already; leave condition out, or use "
            raise ApiError(400, f"{message}{self.served!r}", "condition")
        return (Recipe(concept),) if concept else condition

    def offered(self) -> list[str]:
        """It may read tables."""
        summaries: list[dict[str, Any]] = []
        with suppress(UnreadableFolder):  # the plain model works all the same
            summaries = self.catalog.summaries()
        keys = {Setting().key, Setting(chat=True).key}
        ready = [s for s in summaries if s["object"] == "condition" or keys & s.get("tuned", {}).keys()]
        return [self.served, *(f"{self.served}:{summary['id']}" for summary in ready)]

    def unknown(self, model: str | None) -> ApiError:
        message = f"the model {model!r} is not served here; use {self.served!r}, or another of /v1/models"
        return ApiError(404, message, "model", "model_not_found")
