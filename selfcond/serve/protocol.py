"""The JSON bodies of requests, as pydantic models.

No field is dropped silently: each one is applied, has no effect on the answer, or is refused.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from selfcond.catalog.parsing import (
    MAX_CONDITIONS,
    ConditionError,
    UnknownConcept,
    UnreadableFolder,
    UnusableConcept,
    parse_condition,
)
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.sampling import MOST_ALTERNATIVES, Sampling
from selfcond.serve.errors import ApiError
from selfcond.steering.detector import DEFAULT_K

# These fields are bookkeeping and hints, which do not change the text.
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
# These fields are not supported. Each is accepted only with a value that turns its feature off.
UNSUPPORTED: dict[str, list[Any]] = {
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
TOOL_CHOICES = {"tools": "tool_choice", "functions": "function_call"}  # A choice of "none" disables them.
USE_VLLM = "for tools and JSON mode, serve the model with vLLM and selfcond's vLLM plugin"

MAX_CHOICES = 128  # This limits the number of prompts times n.
MAX_STOPS, LONGEST_STOP = 16, 256
MAX_BIASES, MAX_SCORE_K = 4096, 1000
# These fields go to `Sampling` as they are. It holds their defaults and checks their ranges.
SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]  # OpenAI's range is narrower than that of `Sampling`.
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _listed() -> BeforeValidator:
    """Accept a single value in place of a list of one."""
    return BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class StrictModel(BaseModel):
    """A JSON object that refuses unknown fields, and treats null as a field's default."""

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


class BaseBody(StrictModel):
    """What the bodies of all routes share."""

    ignored: ClassVar[set[str]] = {*StrictModel.ignored, *IGNORED, *UNSUPPORTED}
    unsupported: ClassVar[dict[str, list[Any]]] = UNSUPPORTED
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
        if isinstance(fields, dict):
            _check_unsupported(fields, cls.unsupported)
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
    """Return the API error for a condition that cannot be used."""
    if isinstance(error, UnreadableFolder):
        return ApiError(503, str(error))
    if isinstance(error, UnknownConcept):
        return ApiError(400, f"{error}; /v1/concepts lists them", error.where, "concept_not_found")
    return ApiError(
        400, str(error), error.where, "concept_unusable" if isinstance(error, UnusableConcept) else None
    )


def _check_unsupported(fields: dict[str, Any], unsupported: dict[str, list[Any]]) -> None:
    for name, accepted in unsupported.items():
        value = fields.get(name)
        is_unused = name in TOOL_CHOICES and fields.get(TOOL_CHOICES[name]) == "none"
        if not (
            value is None
            or value in accepted
            or is_unused
            or (name == "best_of" and value == fields.get("n"))
        ):
            fix = USE_VLLM if name in FOR_VLLM else f"leave it out, or give {json.dumps(accepted[0])}"
            raise ApiError(400, f"{name} is not supported; {fix}", name, "unsupported_parameter")


class StreamOptions(StrictModel):
    include_usage: bool = False
    include_obfuscation: bool = False  # This asks for padding in the events, and none is added.


class Body(BaseBody):
    """The body of a request that generates text. `sampling` gives its `Sampling`."""

    prompt_field: ClassVar[str] = "prompt"  # Error messages name these two fields.
    length_field: ClassVar[str] = "max_tokens"
    condition: Annotated[tuple[Recipe, ...], PlainValidator(parse_condition)] = ()
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] = Sampling.top_k  # -1 is off too.
    min_p: float = Sampling.min_p
    repetition_penalty: float | None = Sampling.repetition_penalty
    presence_penalty: Penalty = Sampling.presence_penalty
    frequency_penalty: Penalty = Sampling.frequency_penalty
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    # OpenAI's API has a flag for chats and a count for completions. Both routes accept either.
    logprobs: bool | Alternatives = False
    top_logprobs: Alternatives = 0
    echo: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MAX_STOPS), _listed()
    ] = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MAX_BIASES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator(*SAMPLING_FIELDS)
    @classmethod
    def _suits_sampling(cls, value: Any, info: ValidationInfo) -> Any:
        """Let `Sampling` check each field alone, so that an error can name its field."""
        try:
            Sampling(**{str(info.field_name): value})
        except SelfcondError as error:
            raise ValueError(str(error).replace(f"{info.field_name} is", "the value is")) from None
        return value

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.max_tokens not in (None, self.new_tokens):
            raise ValueError("the limits on the new tokens differ; give only one, such as max_tokens")
        if self.new_tokens == 0 and not self.echo:
            raise ValueError("max_tokens is 0; give 1 or more, or ask for a completion with echo")
        return self

    @property
    def prompts(self) -> list[Any]:
        """The prompts, each as text, token ids or messages."""
        raise NotImplementedError

    @property
    def continued_text(self) -> str:
        """The text of the final message, if the reply continues it."""
        return ""

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        """The number of top tokens to list at each position, or None if no log-probabilities are wanted."""
        if self.logprobs is False and not self.top_logprobs:
            return None
        return max(self.top_logprobs, 0 if self.logprobs is True else self.logprobs)

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            **{name: getattr(self, name) for name in SAMPLING_FIELDS},
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=self.alternatives is not None,
            top_logprobs=self.alternatives or 0,
            echo=self.echo and (self.alternatives is not None or self.new_tokens == 0),
        )


def _as_prompts(value: Any) -> list[Any]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    prompts = [value] if is_prompt(value) else value
    if not (isinstance(prompts, list) and 0 < len(prompts) <= MAX_CHOICES and all(map(is_prompt, prompts))):
        raise ValueError(f"give a string, a list of token ids, or a list of 1 to {MAX_CHOICES} of either")
    return prompts


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    reasoning_effort: Literal["none"] = "none"

    @property
    def prompts(self) -> list[Any]:
        return self.prompt


def _as_text(part: Any) -> Any:
    """Treat a refusal as text that the assistant wrote."""
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part


class TextPart(StrictModel):
    # Clients send these back with an earlier reply.
    ignored: ClassVar[set[str]] = {*StrictModel.ignored, "annotations", "logprobs", "parsed"}
    type: Literal["text", "input_text", "output_text"]
    text: str


class Message(StrictModel):
    # Clients send these back with an earlier reply.
    ignored: ClassVar[set[str]] = {*StrictModel.ignored, "annotations", "parsed", "provider_specific_fields"}
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart, BeforeValidator(_as_text)]],
        Field(fail_fast=True),
        WrapValidator(lambda value, as_parts: value if isinstance(value, str) else as_parts(value)),
    ] = []
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[Any] = []

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            role = fields.get("role")
            if role in ("tool", "function") or fields.get("tool_calls") or fields.get("function_call"):
                raise ValueError(f"tool calls and their results are not supported; {USE_VLLM}")
            if fields.get("content") is None and role != "assistant":
                raise ValueError("it has no content; give its text")
        return fields

    @property
    def text(self) -> str:
        content: Any = self.content
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    def for_template(self) -> dict[str, Any]:
        """Return the message for the chat template. Its content stays a string or a list, as it was sent."""
        role, content = "system" if self.role == "developer" else self.role, self.text or self.refusal
        parts = [{"type": "text", "text": p.text} for p in self.content if isinstance(p, TextPart)]
        extras = {"name": self.name, "reasoning_content": self.reasoning_content or self.reasoning}
        message = {"role": role, "content": parts if parts and self.text else content}
        return message | {name: value for name, value in extras.items() if value}


class Conversation(Body):
    """What the bodies of /v1/chat/completions and /v1/responses share."""

    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # The default is true, unless the final message is continued.
    echo: Literal[False] = False

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt are both true; give only one")
        return self

    @property
    def turns(self) -> list[Message]:
        raise NotImplementedError

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.turns]]

    @property
    def continued_text(self) -> str:
        return self.turns[-1].text if self.continue_final_message else ""


class ChatBody(Conversation):
    prompt_field: ClassVar[str] = "messages"
    messages: list[Message] = Field(min_length=1, fail_fast=True)

    @property
    def turns(self) -> list[Message]:
        return self.messages


class ScoreBody(BaseBody):
    concept: Annotated[list[str], Field(max_length=MAX_CONDITIONS), _listed()] = []
    input: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES), _listed()]
    k: int = Field(DEFAULT_K, ge=1, le=MAX_SCORE_K)
    by_token: bool = False
