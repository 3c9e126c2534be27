"""The decode loop: continuous batching under a token budget, with a condition for each row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain, count

import torch
from torch import Tensor

from selfcond.conditions.bank import Bank
from selfcond.conditions.forcing import Forcing
from selfcond.engine.attention import use_attention
from selfcond.engine.base import Engine
from selfcond.engine.forward import Forward, Graphs, graph_shape
from selfcond.engine.lean.planning import LeanForcing
from selfcond.engine.pages import Pages
from selfcond.engine.request import Request
from selfcond.engine.rope import LongRope
from selfcond.engine.runner import Runner
from selfcond.engine.sampler import score_prompt, unscored
from selfcond.engine.scheduler import Scheduler, share_prefill
from selfcond.engine.step import Chunk, Shape
from selfcond.errors import SelfcondError
from selfcond.model.anatomy import rope_switch
from selfcond.model.memory import enough_memory
from selfcond.model.patching import inference, patch
from selfcond_kernels.attention import PAGE

# Prompt tokens in one step: enough to fill the matmuls, few enough that decoding rows barely wait.
PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}

Pass = tuple[dict[Request, Chunk], Tensor]  # with the logits after each chunk


class DecodeLoop(Engine):
    def __init__(
        self,
        runner: Runner,
        forward: Forward,
        bank: Bank,
        pages: Pages,
        max_rows: int,
        most_tokens: int,
        backend: str | None,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(runner, bank.fit, max_rows)
        self.forward, self.bank, self.pages = forward, bank, pages
        self.most_tokens = min(most_tokens, pages.span)  # of one row
        self.prefill_tokens = PREFILL_TOKENS.get(forward.device.type, PREFILL_TOKENS["cpu"])
        capturable: dict[object, bool] = runner.remember(("capturable", backend), dict)
        self.graphs = Graphs(forward.device, max_rows, capturable) if cuda_graphs else None
        if self.graphs:  # left to the garbage collector, they could be freed while another engine captures
            runner.stack.callback(self.graphs.clear)
        switch = rope_switch(self.model)
        self._rope = (
            LongRope(runner.stack, self.model, switch, pages) if switch and most_tokens > switch else None
        )
        self._is_plain = False
        self._forcing = Forcing(
            runner.stack, bank, lambda rows: None if self._is_plain else forward.step.slots, backend
        )
        self._taps = LeanForcing(bank, forward.lean, backend != "sparse")
        self._bank_version = bank.version
        self.schedule = Scheduler(self.waiting, pages, bank, max_rows)
        self._turns = count(1)
        self._ahead: Pass | None = None  # the next step's, if it is under way; to run it again does no harm

    @property
    def running(self) -> int:
        return len(self.schedule.rows)

    def check(self, request: Request) -> None:
        super().check(request)
        if request.cache_tokens > self.most_tokens:
            raise SelfcondError(
                f"a request needs {request.cache_tokens:,} tokens of cache and the budget is "
                f"{self.most_tokens:,}; shorten it, or raise the budget"
            )

    def submit(self, request: Request) -> None:
        super().submit(request)
        if self._rope and len(request.prompt) <= self._rope.switch < request.cache_tokens:
            request.stem = None  # it will write its prompt's keys again
        self.schedule.has_owners |= request.owner is not None

    def cancel(self, request: Request) -> None:
        super().cancel(request)
        self.schedule.release(request)

    def capture(self) -> None:
        self._ahead = None  # all graphs write their logits to one place
        shapes = [Shape(rows, rows, 0) for rows in range(1, self.max_rows + 1)]
        most = min(self.prefill_tokens + self.max_rows, self.max_rows * self.most_tokens)
        shapes += [Shape(tokens, 1, 1) for tokens in range(2, most + 1)]
        tile, spare = self.forward.cache.tile, self.pages.spare_base
        # The largest first: the others then find their memory among its.
        for shape in sorted({graph_shape(shape, self.max_rows, tile) for shape in shapes}, reverse=True):
            for is_forced in {True, False} if self.bank.in_use else {False}:
                if self.graphs and self.graphs.usable:
                    self._force(self.bank.in_use if is_forced else set())
                    with inference(self.model):
                        self.forward.replayed(self.graphs, shape, [], spare, is_forced)

    @contextmanager
    def plain(self) -> Iterator[Runner]:
        with ExitStack() as stack:
            self._force(set())  # the next step forces its own sites again
            stack.callback(self.forward.lean.tap, lambda sites: None)
            patch(stack, self, "_is_plain", True)
            use_attention(stack, self.model, self._runner.own_attention)
            yield self._runner

    def step(self) -> list[Request]:
        ahead, self._ahead = self._ahead, None
        with inference(self.model), enough_memory("a step", "lower the batch size or the cache's budget"):
            if not (current := ahead if ahead and self.schedule.rows else self._start()):
                return []
            chunks, logits = current
            drawn = self.sampler.draw(logits, list(chunks))
            read = _reading(drawn)
            self._ahead = self._start_ahead(chunks, drawn)
        advanced = []
        for (request, chunk), token in zip(chunks.items(), read(), strict=True):
            if not (row := self.schedule.rows.get(request)):  # it ended after its pass began
                continue
            row.cached += len(chunk.ids)
            if row.cached == request.length:
                request.accept(token)
                advanced.append(request)
                if request.finish:
                    self.schedule.release(request)
        return advanced

    def _start(self) -> Pass | None:
        self.schedule.grow()
        self.schedule.admit()
        if not self.schedule.rows:
            return None
        chunks = self._next_chunks()
        self.pages.upload(self.forward.cache)
        return chunks, self._logits(chunks)

    def _start_ahead(self, chunks: dict[Request, Chunk], drawn: Tensor) -> Pass | None:
        """Queue the next pass while this one runs, if all it needs is the tokens that are being drawn."""
        rows, ahead = self.schedule.rows, {}
        if (
            not (self.graphs and self.graphs.usable)
            or self._rope
            or (self.waiting and self.schedule.has_owners)
        ):
            return None
        for number, (request, chunk) in enumerate(chunks.items()):
            if (length := chunk.position + len(chunk.ids)) < request.length:  # it is still reading
                return None
            if not (row := rows.get(request)) or len(request.tokens) + 1 >= request.max_new_tokens:
                continue
            if length == row.next_stage:  # its condition changes first
                return None
            if not (length % PAGE or self.pages.grow(row.base, length + 1)):
                return None
            ahead[request] = Chunk([number], length, row.base, row.slot, row.forced)
        if not ahead or not rows.keys() <= chunks.keys() or (self.waiting and len(ahead) < self.max_rows):
            return None
        self.pages.upload(self.forward.cache)
        return ahead, self._replayed(self.graphs, list(ahead.values()), drawn)

    def _next_chunks(self) -> dict[Request, Chunk]:
        """A token from each decoding row, and as much of the waiting prompts as the budget takes."""
        rows, chunks = self.schedule.rows, {}
        if self._rope:
            self._rope.follow(rows)
        reading = {r: row for r, row in rows.items() if not (r.tokens and row.cached + 1 == r.length)}
        counts = share_prefill(reading, self.prefill_tokens, next(self._turns)) if reading else {}
        for request, row in rows.items():
            if request not in counts:
                ids = request.tokens[-1:]
            elif counts[request]:  # a row that starts again reads its own tokens like a prompt
                ids = [*request.prompt, *request.tokens][row.cached : row.cached + counts[request]]
            else:
                continue
            ids = ids[: self.schedule.follow(request, row)]
            chunks[request] = Chunk(ids, row.cached, row.base, row.slot, row.forced)
        return chunks

    def _logits(self, by_request: dict[Request, Chunk]) -> Tensor:
        live, chunks = self.bank.live, list(by_request.values())
        if any(r.sampling.echo and unscored(r, c.position + len(c.ids)) for r, c in by_request.items()):
            self._force(live)
            return self._echoing_logits(by_request)
        if self.graphs and self.graphs.usable:
            return self._replayed(self.graphs, chunks)
        self._force(live)
        return self.forward.logits(chunks)

    def _replayed(self, graphs: Graphs, chunks: list[Chunk], drawn: Tensor | None = None) -> Tensor:
        # A graph's launches are fixed, so there is one with no overwrite and one with all in use.
        live, tile = self.bank.live, self.forward.cache.tile
        self._force(self.bank.in_use if live else live)
        shape = graph_shape(Shape.of(chunks, tile), self.max_rows, tile)
        return self.forward.replayed(graphs, shape, chunks, self.pages.spare_base, bool(live), drawn)

    def _echoing_logits(self, chunks: dict[Request, Chunk]) -> Tensor:
        """Those after each chunk, from a pass that also scores the prompts that ask for it."""
        ends = list(accumulate(len(chunk.ids) for chunk in chunks.values()))
        scored = [  # among the step's tokens
            [end - read + position for position in unscored(request, read)]
            for (request, chunk), end in zip(chunks.items(), ends, strict=True)
            for read in [chunk.position + len(chunk.ids)]
        ]
        wanted = [[end - 1 for end in ends], *scored]
        logits = self.forward.logits_at(list(chunks.values()), list(chain(*wanted)))
        last, *parts = logits.split(list(map(len, wanted)))
        for request, part in zip(chunks, parts, strict=True):
            score_prompt(request, part)
        return last

    def _force(self, sites: set[int]) -> None:
        self._forcing.refresh(sites - self._taps.sites)
        self._taps.refresh(sites)
        if self.graphs and self._bank_version != self.bank.version:
            self.graphs.clear()
            self._bank_version = self.bank.version


def _reading(tokens: Tensor) -> Callable[[], list[int]]:
    """Start to copy them to the host. The function waits for that, and not for work that is queued later."""
    if not tokens.is_cuda:
        return tokens.tolist
    copy = tokens.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return read
