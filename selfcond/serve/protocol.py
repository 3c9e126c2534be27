"""The bodies of requests. Every field is honoured, has no bearing on the text, or is refused."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from selfcond.conditions.recipe import Recipe
from selfcond.serve.errors import ApiError
from selfcond.steering.errors import ConditionError, UnknownConcept, UnreadableFolder, UnusableConcept
from selfcond.steering.parsing import parse_condition

MAX_CHOICES = 128  # prompts times n
MAX_STOPS, LONGEST_STOP = 16, 256

# Bookkeeping and hints, which leave the text as it is.
IGNORED = {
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
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "min_p": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}


def _listed(item: Callable[[Any], Any] = lambda value: value) -> BeforeValidator:
    """One value stands for a list of one."""
    return BeforeValidator(lambda value: value if isinstance(value, list) else [item(value)])


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("give a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        if unknown := given.keys() - cls.model_fields.keys():
            raise ValueError(f"{min(unknown)!r} is not a field that this server supports; leave it out")
        return given


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding of the events; none is added


class Body(_Object):
    model: str | None = None
    condition: Annotated[tuple[Recipe, ...], PlainValidator(parse_condition)] = ()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 are both in use for "off"
    repetition_penalty: float | None = Field(None, gt=0)  # by default the checkpoint's
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MAX_STOPS), _listed()
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def prompts(self) -> list[Any]:
        """Each is text, token ids or messages."""
        raise NotImplementedError

    @property
    def new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
        try:
            body = cls.model_validate(_without_neutral(fields) if isinstance(fields, dict) else fields)
        except ConditionError as error:
            raise refusal(error) from None
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {message}", param or None) from None
        if body.max_tokens not in (None, body.new_tokens):
            raise ApiError(400, "max_tokens and max_completion_tokens differ; give one", "max_tokens")
        return body


def refusal(error: ConditionError) -> ApiError:
    if isinstance(error, UnreadableFolder):
        return ApiError(503, str(error))
    if isinstance(error, UnknownConcept):
        return ApiError(400, f"{error}; /v1/concepts lists them", error.where, "concept_not_found")
    return ApiError(
        400, str(error), error.where, "concept_unusable" if isinstance(error, UnusableConcept) else None
    )


def _without_neutral(fields: dict[str, Any]) -> dict[str, Any]:
    for name, neutral in NEUTRAL.items():
        value = fields.get(name)
        if value is None or (name == "best_of" and value == fields.get("n")):
            continue
        if value not in neutral or (name == "logprobs" and value is not False):  # 0 asks for some
            message = f"{name} is not supported; leave it out, or give {json.dumps(neutral[0])}"
            raise ApiError(400, message, name, "unsupported_parameter")
    return {name: value for name, value in fields.items() if name not in NEUTRAL and name not in IGNORED}


def _as_prompts(value: Any) -> list[Any]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    prompts = [value] if is_prompt(value) else value
    if not (isinstance(prompts, list) and 0 < len(prompts) <= MAX_CHOICES and all(map(is_prompt, prompts))):
        raise ValueError(f"give a string, a list of token ids, or a list of 1 to {MAX_CHOICES} of either")
    return prompts


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]

    @property
    def prompts(self) -> list[Any]:
        return self.prompt


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], Field(fail_fast=True), _listed(lambda text: {"type": "text", "text": text})
    ]
    name: str | None = None
    # Clients send these back with an earlier reply.
    annotations: list[Any] = []
    tool_calls: list[Any] = Field([], max_length=0)

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]
