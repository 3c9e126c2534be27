"""Sampling one sentence from a chat model for each prompt."""

import re
from collections.abc import Sequence

import torch
from sentencex import segment

from selfcond.concept_writer.prompts import SentencePrompt
from selfcond.concepts.words import words
from selfcond.engine.request import Request
from selfcond.errors import SelfcondError
from selfcond.generation.generate import complete
from selfcond.generation.prompts import apply_template, decode_after, template_variables
from selfcond.generation.requests import RequestBuilder
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import can_chat
from selfcond.sampling import Sampling

SAMPLING = Sampling(temperature=0.9, top_k=50, top_p=0.9, repetition_penalty=1.0)
NEW_TOKENS = 44
LEAST_WORDS = 5

_WHOLE = re.compile(r"[^*#<>|\[\]{}_]+[.!?]")  # A finished sentence with no markup or placeholder.
_ABOUT_THE_TASK = re.compile(
    r"(?i)\b(sentence|question|answer|ask|short fact|fact about|line of news|as an AI|assist|I'm sorry)"
)


def draft(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    prompts: Sequence[SentencePrompt],
    seed: int,
    progress: bool | None,
) -> list[str]:
    """Return a sentence for each prompt, or "" if the reply does not begin with a whole, plain sentence."""
    if not can_chat(tokenizer):
        raise SelfcondError(
            f"{tokenizer.name_or_path or 'the model'} has no chat template, so it cannot write a concept; "
            "name a chat model as the writer, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    builder = RequestBuilder(model, tokenizer)
    openings: dict[Request, str] = {}

    def reply(request: Request) -> str:
        return openings[request] + decode_after(tokenizer, request.prompt, request.tokens)

    for i, prompt in enumerate(prompts):
        ids = _prefilled_reply(tokenizer, prompt)
        request = builder.request(ids, NEW_TOKENS, None, SAMPLING, (seed * len(prompts) + i) % 2**63)
        request.is_over = lambda request: first_sentence(text := reply(request)) != text.strip(" ")
        openings[request] = prompt.opening
    complete(model, list(openings), progress=progress)
    sentences = [first_sentence(reply(request)) for request in openings]
    return [
        text if is_plain(text, prompt.subject) else ""
        for text, prompt in zip(sentences, prompts, strict=True)
    ]


def _prefilled_reply(tokenizer: Tokenizer, prompt: SentencePrompt) -> list[int]:
    """Return the ids of a chat whose answer has begun, so that a thinking model skips its thinking."""
    messages = [{"role": "user", "content": prompt.request}, {"role": "assistant", "content": prompt.opening}]
    variables = template_variables(tokenizer, None, "none") | {"continue_final_message": True}
    try:
        return apply_template(tokenizer, messages, variables)
    except SelfcondError as error:
        raise SelfcondError(
            "the model's chat template cannot continue a reply; name another writer"
        ) from error


def first_sentence(text: str) -> str:
    return next(iter(segment("en", text.split("\n")[0])), "").strip()


def is_plain(sentence: str, subject: str) -> bool:
    own = words(sentence)
    return (
        bool(_WHOLE.fullmatch(sentence))
        and sentence.count('"') % 2 == 0
        and len(own) >= LEAST_WORDS
        and len(set(own)) > len(own) / 2
        and all(found.lower() in subject.lower() for found in _ABOUT_THE_TASK.findall(sentence))
    )
