"""The interface that both engines share: requests are submitted, and each step adds tokens to them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn
from weakref import WeakSet

from transformers import PreTrainedModel

from selfcond.conditions.checker import ConditionChecker
from selfcond.engine.request import Request
from selfcond.engine.runner import Runner
from selfcond.engine.sampler import Sampler, check_echo
from selfcond.errors import SelfcondError, TooLong
from selfcond.model.anatomy import check_vocabulary, describe_limit, embedding_weight, longest_text


def check_prompt(model: PreTrainedModel, request: Request, limit: int | None = None) -> None:
    """Refuse a request that does not fit the model. `limit` is a context length below the model's own."""
    length, most = len(request.prompt), longest_text(model)
    if not length or min(request.prompt) < 0:
        raise SelfcondError("the prompt is empty or holds a negative token id; give some text")
    if length + request.max_new_tokens > (limit or most):
        bound = describe_limit(model) if limit in (None, most) else f"the context length of {limit:,}"
        size = f"{length:,}" if length <= (limit or most) else f"over {limit or most:,}"  # perhaps cut
        raise TooLong(
            f"a prompt of {size} tokens and {request.max_new_tokens:,} new ones together exceed {bound}; "
            "shorten the prompt or ask for fewer tokens"
        )
    check_vocabulary(model, max(request.prompt))
    check_echo(request)
    if (bias := request.sampling.logit_bias) and max(bias) >= (known := len(embedding_weight(model))):
        raise SelfcondError(f"logit_bias names token {max(bias)}; the model's vocabulary ends at {known - 1}")


def _refuse_closed(*arguments: object) -> NoReturn:
    raise SelfcondError(
        "the engine is closed; call `step` or iterate over `run` only inside its `with` block"
    )


class Engine(ABC):
    """Runs requests in batches. Only `check` may be called from a thread other than the one that steps."""

    def __init__(self, runner: Runner, checker: ConditionChecker, max_rows: int) -> None:
        self.model, self.checker, self.max_rows, self._runner = runner.model, checker, max_rows, runner
        self.sampler = Sampler(self.model)
        self.waiting: deque[Request] = deque()
        self._submitted: WeakSet[Request] = WeakSet()
        # Once the model is restored, a step would run it with no cache and no condition.
        closed = dict.fromkeys(("submit", "step", "capture", "plain"), _refuse_closed)
        runner.stack.callback(vars(self).update, closed)

    @property
    def running(self) -> int:
        """The number of requests in the batch."""
        return 0

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def check(self, request: Request) -> None:
        """Refuse a request that could not run, before it can harm a batch."""
        check_prompt(self.model, request)
        if request.condition is not None:
            self.checker.check(request.condition)

    def submit(self, request: Request) -> None:
        """Queue a request. It joins the batch, in its turn, at the first step with room for it."""
        if request.finish or request in self._submitted:
            raise SelfcondError("a request runs only once; make a new Request for each text")
        self.check(request)
        self._submitted.add(request)
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """End a request now, and free its row."""
        request.finish = request.finish or "cancelled"
        if request in self.waiting:
            self.waiting.remove(request)

    def capture(self) -> None:  # noqa: B027
        """Record every CUDA graph now, so that no request has to wait for one."""

    @contextmanager
    def plain(self) -> Iterator[Runner]:
        """Lend the engine's runner between steps, with nothing forced. Running requests are not disturbed."""
        yield self._runner

    @abstractmethod
    def step(self) -> list[Request]:
        """Run one step, and return the requests that gained a token or finished."""

    def run(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Submit the requests, and yield each one when it finishes."""
        for request in requests:
            self.submit(request)
        while not self.idle:
            yield from (request for request in self.step() if request.finish)
