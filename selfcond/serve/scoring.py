"""The route that scores texts with a concept's experts, a few at a time between the batch's steps."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from selfcond.errors import TooLong
from selfcond.experts.table import Experts
from selfcond.generation.chat import check_unicode
from selfcond.generation.engine import Engine
from selfcond.io.reading import excerpt
from selfcond.responses.sentences import tokenise
from selfcond.serve.batcher import Errand
from selfcond.serve.errors import ApiError, to_json
from selfcond.serve.exchange import json_in_parts, read_body, watching_client
from selfcond.serve.job import Ticket
from selfcond.serve.protocol import ScoreBody
from selfcond.serve.service import Service
from selfcond.steering.detector.scores import Scores
from selfcond.steering.detector.scoring import score

ERRAND_TOKENS = 512  # between two steps, unless one text has more
LONGEST_TEXT = 4096  # tokens; a text is read in one pass, for which the batch waits


class Scoring:
    def __init__(self, service: Service) -> None:
        self.service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, ticket = self.service, Ticket[Scores](1)
        body = ScoreBody.parse(await read_body(scope, receive, service.settings.max_body))
        named = service.names.concept(body.model)
        if not (concepts := list(dict.fromkeys(body.concept or ([named] if named else [])))):
            raise ApiError(400, "concept: give the name of a table, or a list of names", "concept")
        with service.admit(ticket), watching_client(receive, ticket):
            tables, lengths = await service.prepare(concepts, "input", partial(self._check, body, concepts))
            scored = []
            for texts in _portions(body.input, lengths):
                service.batcher.run(Errand(partial(self._score, body, tables, texts), ticket.hear))
                scored += await ticket.news()
            response = await json_in_parts(self._reply(scored, concepts, sum(lengths)))
            await response(scope, receive, send)

    def _check(self, body: ScoreBody, concepts: list[str]) -> tuple[list[Experts], list[int]]:
        service, limit = self.service, min(self.service.context, LONGEST_TEXT)
        tables = list(map(service.catalog.table, concepts))
        texts = list(map(check_unicode, body.input))
        sentences = tokenise(service.batcher.engine.model, service.tokenizer, texts, False)
        for text, sentence in zip(body.input, sentences, strict=True):
            if len(sentence.ids) > limit:
                raise TooLong(f"the text {excerpt(text)} is past the limit of {limit:,} tokens; shorten it")
        return tables, [len(sentence.ids) for sentence in sentences]

    def _score(self, body: ScoreBody, tables: list[Experts], texts: list[str], engine: Engine) -> Scores:
        return score(engine, self.service.tokenizer, tables, texts, k=body.k, by_token=body.by_token)

    def _reply(self, scored: list[Scores], concepts: list[str], tokens: int) -> Iterator[bytes]:
        head = {"object": "list", "model": self.service.name, "usage": {"prompt_tokens": tokens}}
        yield f'{to_json(head)[:-1]},"data":['.encode()
        for index, (scores, row) in enumerate((s, row) for s in scored for row in range(len(s))):
            entry: dict[str, Any] = {"object": "score", "index": index}
            entry["scores"] = dict(zip(concepts, map(_number, scores[row].tolist()), strict=True))
            if scores.readings:
                _, entry["tokens"], values = scores.readings[row]
                by_concept = zip(concepts, values.T.tolist(), strict=True)
                entry["token_scores"] = {name: list(map(_number, own)) for name, own in by_concept}
            yield b"," * bool(index) + to_json(entry).encode()
        yield b"]}"


def _portions(texts: list[str], lengths: list[int]) -> Iterator[list[str]]:
    first = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > ERRAND_TOKENS:
            yield texts[first:index]
            first, tokens = index, 0
        tokens += length
    yield texts[first:]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
