"""Reading a JSON body. Every field is honoured, has no bearing on the answer, or is refused."""

import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from selfcond.serve.errors import ApiError
from selfcond.steering.errors import ConditionError, UnknownConcept, UnreadableFolder, UnusableConcept

# Bookkeeping and hints, which leave the text as it is.
IGNORED = {
    "cache_prompt",
    "cache_salt",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Settings that we lack, with the values at which they ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "audio": [None],
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [None],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    "web_search_options": [None],
}
FOR_VLLM = {"function_call", "functions", "response_format", "tool_choice", "tools"}
TOOL_CHOICES = {"tools": "tool_choice", "functions": "function_call"}  # with "none", the tools go unused
USE_VLLM = "for tools and JSON mode, serve the model with vLLM and selfcond's vLLM plugin"


def listed(item: Callable[[Any], Any] = lambda value: value) -> BeforeValidator:
    """One value stands for a list of one."""
    return BeforeValidator(lambda value: value if isinstance(value, list) else [item(value)])


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)
    ignored: ClassVar[set[str]] = {"cache_control", "prompt_cache_breakpoint"}

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("give a JSON object")
        given = {
            name: value for name, value in fields.items() if value is not None and name not in cls.ignored
        }
        if unknown := given.keys() - cls.model_fields.keys():
            raise ValueError(f"{min(unknown)!r} is not a field that this server supports; leave it out")
        return given


class Asking(Object):
    """A whole body."""

    ignored: ClassVar[set[str]] = {*Object.ignored, *IGNORED, *NEUTRAL}
    neutral: ClassVar[dict[str, list[Any]]] = NEUTRAL
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
        if isinstance(fields, dict):
            _check_neutral(fields, cls.neutral)
        try:
            return cls.model_validate(fields)
        except ConditionError as error:
            raise refusal(error) from None
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {message}", param or None) from None


def refusal(error: ConditionError) -> ApiError:
    if isinstance(error, UnreadableFolder):
        return ApiError(503, str(error))
    if isinstance(error, UnknownConcept):
        return ApiError(400, f"{error}; /v1/concepts lists them", error.where, "concept_not_found")
    return ApiError(
        400, str(error), error.where, "concept_unusable" if isinstance(error, UnusableConcept) else None
    )


def _check_neutral(fields: dict[str, Any], lacking: dict[str, list[Any]]) -> None:
    for name, neutral in lacking.items():
        value = fields.get(name)
        is_unused = name in TOOL_CHOICES and fields.get(TOOL_CHOICES[name]) == "none"
        if not (
            value is None or value in neutral or is_unused or (name == "best_of" and value == fields.get("n"))
        ):
            fix = USE_VLLM if name in FOR_VLLM else f"leave it out, or give {json.dumps(neutral[0])}"
            raise ApiError(400, f"{name} is not supported; {fix}", name, "unsupported_parameter")
