"""From a body to the checked requests of its choices."""

from selfcond.conditions.condition import Condition
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.chat import template_variables
from selfcond.generation.engine import Engine
from selfcond.generation.request import Request
from selfcond.model.anatomy import embedding_weight
from selfcond.serve.errors import ApiError
from selfcond.serve.protocol import Body, Conversation
from selfcond.serve.settings import Settings

DEFAULT_TOKENS = 16  # of a completion, as in OpenAI's API; a chat reply runs to its end
ENDING = {"continue_final_message", "add_generation_prompt"}  # the fields that say how a chat's prompt ends
MAX_LOGPROBS = 1 << 20  # in one reply, alternatives included


def make_requests(
    builder: RequestBuilder,
    engine: Engine,
    settings: Settings,
    body: Body,
    condition: Condition | None,
    seed: int,
) -> list[Request]:
    chat, asked, most = isinstance(body, Conversation), body.new_tokens, settings.max_tokens
    if asked and asked > most:
        message = f"{body.length_field} is past this server's limit of {most:,}; ask for fewer"
        raise ApiError(400, message, body.length_field)
    if body.stop_token_ids and max(body.stop_token_ids) >= (known := len(embedding_weight(builder.model))):
        message = f"stop_token_ids names token {max(body.stop_token_ids)}; the vocabulary ends at {known - 1}"
        raise ApiError(400, message, "stop_token_ids")
    variables = dict(settings.chat_template_kwargs or {})
    if isinstance(body, Conversation):
        variables |= template_variables(builder.tokenizer, body.chat_template_kwargs, body.effort)
        variables |= body.model_dump(include=ENDING, exclude_none=True)
    sampling, owner, requests = body.sampling, object(), list[Request]()
    for prompt in body.prompts:
        ids = builder.encode(prompt, variables=variables)
        default = min(most, max(builder.limit - len(ids), 1), most if chat else DEFAULT_TOKENS)
        length, stem = default if asked is None else asked, object() if body.n > 1 else None
        for request in builder.requests(
            [ids] * body.n, length, condition, sampling, seed + len(requests), chat
        ):
            request.owner, request.stem = owner, stem
            requests.append(request)
        engine.check(requests[-1])
    if body.alternatives is not None:
        tokens = sum(request.max_new_tokens + body.echo * len(request.prompt) for request in requests)
        if (count := tokens * (1 + body.alternatives)) > MAX_LOGPROBS:
            message = f"that makes {count:,} log-probabilities, past the limit of {MAX_LOGPROBS:,}"
            raise ApiError(400, f"{message}; ask for fewer choices, tokens or alternatives", "logprobs")
    return requests
