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
from selfcond.engine.lean.forcing import LeanForcing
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

# The prompt tokens in one step are enough to fill the matmuls, and few enough that decoding rows barely wait.
PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}

Pass = tuple[dict[Request, Chunk], Tensor]  # each request's chunk, and the logits after each chunk


class DecodeLoop(Engine):
    """The fast engine. Each step is one forward pass over the tokens of all rows, with a paged cache."""

    def __init__(
        self,
        runner: Runner,
        forward: Forward,
        bank: Bank,
        pages: Pages,
        max_rows: int,
        max_row_tokens: int,
        backend: str | None,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(runner, bank.checker, max_rows)
        self.forward, self.bank, self.pages = forward, bank, pages
        self.max_row_tokens = min(max_row_tokens, pages.span)  # the most tokens that one row may cache
        self.prefill_tokens = PREFILL_TOKENS.get(forward.device.type, PREFILL_TOKENS["cpu"])
        capturable: dict[object, bool] = runner.remember(("capturable", backend), dict)
        self.graphs = Graphs(forward.device, max_rows, capturable) if cuda_graphs else None
        if self.graphs:  # The garbage collector could otherwise free them while another engine captures.
            runner.stack.callback(self.graphs.clear)
        switch = rope_switch(self.model)
        self._rope = (
            LongRope(runner.stack, self.model, switch, pages) if switch and max_row_tokens > switch else None
        )
        self._is_plain = False
        self._forcing = Forcing(
            runner.stack, bank, lambda rows: None if self._is_plain else forward.step.slots, backend
        )
        self._lean_forcing = LeanForcing(bank, forward.lean, backend != "sparse")
        self._bank_version = bank.version
        self.scheduler = Scheduler(self.waiting, pages, bank, max_rows)
        self._turns = count(1)
        # This is the next step's pass, if it was queued early. Dropping it and running it again does no harm.
        self._ahead: Pass | None = None

    @property
    def running(self) -> int:
        return len(self.scheduler.rows)

    def check(self, request: Request) -> None:
        super().check(request)
        if request.cache_tokens > self.max_row_tokens:
            raise SelfcondError(
                f"a request needs {request.cache_tokens:,} tokens of cache, and the budget is "
                f"{self.max_row_tokens:,}; shorten the request, or raise cache_tokens"
            )

    def submit(self, request: Request) -> None:
        super().submit(request)
        if self._rope and len(request.prompt) <= self._rope.switch < request.cache_tokens:
            request.prompt_group = None  # Long RoPE will rewrite its prompt's keys, so they cannot be shared.
        self.scheduler.has_owners |= request.owner is not None

    def cancel(self, request: Request) -> None:
        super().cancel(request)
        self.scheduler.release(request)

    def capture(self) -> None:
        self._ahead = None  # All graphs write their logits to one buffer.
        shapes = [Shape(rows, rows, 0) for rows in range(1, self.max_rows + 1)]
        most = min(self.prefill_tokens + self.max_rows, self.max_rows * self.max_row_tokens)
        shapes += [Shape(tokens, 1, 1) for tokens in range(2, most + 1)]
        tile, spare = self.forward.cache.tile, self.pages.spare_base
        # The largest graph comes first, so that the others can reuse its memory.
        for shape in sorted({graph_shape(shape, self.max_rows, tile) for shape in shapes}, reverse=True):
            for is_forced in {True, False} if self.bank.in_use else {False}:
                if self.graphs and self.graphs.usable:
                    self._hook_sites(self.bank.in_use if is_forced else set())
                    with inference(self.model):
                        self.forward.replayed(self.graphs, shape, [], spare, is_forced)

    @contextmanager
    def plain(self) -> Iterator[Runner]:
        with ExitStack() as stack:
            self._hook_sites(set())  # The next step forces its own sites again.
            stack.callback(self.forward.lean.set_hooks, lambda sites: None)
            patch(stack, self, "_is_plain", True)
            use_attention(stack, self.model, self._runner.own_attention)
            yield self._runner

    def step(self) -> list[Request]:
        ahead, self._ahead = self._ahead, None
        with inference(self.model), enough_memory("a step", "lower the batch size or cache_tokens"):
            if not (current := ahead if ahead and self.scheduler.rows else self._start()):
                return []
            chunks, logits = current
            sampled = self.sampler.sample(logits, list(chunks))
            read = _start_copy(sampled)
            self._ahead = self._start_ahead(chunks, sampled)
        advanced = []
        for (request, chunk), token in zip(chunks.items(), read(), strict=True):
            if not (row := self.scheduler.rows.get(request)):  # The request ended after its pass began.
                continue
            row.cached += len(chunk.ids)
            if row.cached == request.length:
                request.accept(token)
                advanced.append(request)
                if request.finish:
                    self.scheduler.release(request)
        return advanced

    def _start(self) -> Pass | None:
        """Schedule the rows and run their forward pass. Return None if there are no rows."""
        self.scheduler.grow()
        self.scheduler.admit()
        if not self.scheduler.rows:
            return None
        chunks = self._next_chunks()
        self.pages.upload(self.forward.cache)
        return chunks, self._logits(chunks)

    def _start_ahead(self, chunks: dict[Request, Chunk], sampled: Tensor) -> Pass | None:
        """Queue the next pass while this one runs, if it needs only the tokens that are being sampled."""
        rows, ahead = self.scheduler.rows, {}
        if (
            not (self.graphs and self.graphs.usable)
            or self._rope
            or (self.waiting and self.scheduler.has_owners)
        ):
            return None
        for number, (request, chunk) in enumerate(chunks.items()):
            if (length := chunk.position + len(chunk.ids)) < request.length:  # The row is still in prefill.
                return None
            if not (row := rows.get(request)) or len(request.tokens) + 1 >= request.max_new_tokens:
                continue
            if length == row.next_stage:  # The row's condition changes first.
                return None
            if not (length % PAGE or self.pages.grow(row.base, length + 1)):
                return None
            ahead[request] = Chunk([number], length, row.base, row.slot, row.forced)
        if not ahead or not rows.keys() <= chunks.keys() or (self.waiting and len(ahead) < self.max_rows):
            return None
        self.pages.upload(self.forward.cache)
        return ahead, self._replayed(self.graphs, list(ahead.values()), sampled)

    def _next_chunks(self) -> dict[Request, Chunk]:
        """Return one token for each decoding row, and as many prompt tokens as the prefill budget allows."""
        rows, chunks = self.scheduler.rows, {}
        if self._rope:
            self._rope.follow(rows)
        prefilling = {r: row for r, row in rows.items() if not (r.tokens and row.cached + 1 == r.length)}
        counts = share_prefill(prefilling, self.prefill_tokens, next(self._turns)) if prefilling else {}
        for request, row in rows.items():
            if request not in counts:
                ids = request.tokens[-1:]
            elif counts[request]:  # A preempted row prefills its own tokens like a prompt.
                ids = [*request.prompt, *request.tokens][row.cached : row.cached + counts[request]]
            else:
                continue
            ids = ids[: self.scheduler.advance_stage(request, row)]
            chunks[request] = Chunk(ids, row.cached, row.base, row.slot, row.forced)
        return chunks

    def _logits(self, by_request: dict[Request, Chunk]) -> Tensor:
        live, chunks = self.bank.live, list(by_request.values())
        if any(r.sampling.echo and unscored(r, c.position + len(c.ids)) for r, c in by_request.items()):
            self._hook_sites(live)
            return self._echoing_logits(by_request)
        if self.graphs and self.graphs.usable:
            return self._replayed(self.graphs, chunks)
        self._hook_sites(live)
        return self.forward.logits(chunks)

    def _replayed(self, graphs: Graphs, chunks: list[Chunk], sampled: Tensor | None = None) -> Tensor:
        # A graph's launches are fixed, so one graph forces nothing and another forces every site in use.
        live, tile = self.bank.live, self.forward.cache.tile
        self._hook_sites(self.bank.in_use if live else live)
        shape = graph_shape(Shape.of(chunks, tile), self.max_rows, tile)
        return self.forward.replayed(graphs, shape, chunks, self.pages.spare_base, bool(live), sampled)

    def _echoing_logits(self, chunks: dict[Request, Chunk]) -> Tensor:
        """Return the logits after each chunk, from a pass that also scores prompts for `echo`."""
        ends = list(accumulate(len(chunk.ids) for chunk in chunks.values()))
        scored = [  # indices into the step's tokens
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

    def _hook_sites(self, sites: set[int]) -> None:
        self._forcing.refresh(sites - self._lean_forcing.sites)
        self._lean_forcing.refresh(sites)
        if self.graphs and self._bank_version != self.bank.version:
            self.graphs.clear()
            self._bank_version = self.bank.version


def _start_copy(tokens: Tensor) -> Callable[[], list[int]]:
    """Start copying tokens to the host, and return a function that waits for that copy alone."""
    if not tokens.is_cuda:
        return tokens.tolist
    copy = tokens.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return read
