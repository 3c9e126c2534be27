"""The scheduler decides which requests get a row and cache pages, and how many prompt tokens each prefills.

Rows go to the owner that has the fewest, and within an owner in order. The library's requests have no owner,
so they are served strictly in order, and short ones cannot starve a long one.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from selfcond.conditions.bank import UNFORCED, Bank
from selfcond.conditions.condition import ENDLESS, Condition
from selfcond.engine.pages import Pages, pages_for
from selfcond.engine.request import Request
from selfcond_kernels.attention import PAGE

MAX_SHARES = 4  # More shares of a step's prefill would leave attention's tiles partly empty.
ECHO_COST = 2  # A token that is scored also goes through the LM head.


@dataclass
class Row:
    """The state of a request that has a place in the cache."""

    base: int  # its first address in the cache
    forced: range  # the positions that its condition acts on
    cached: int = 0  # the tokens in the cache, which only its prompt group may share
    held: Condition | None = None  # its condition, or the present stage of one that has parts
    slot: int = UNFORCED  # the slot of `held` in the bank
    next_stage: int = ENDLESS  # the position at which the next stage starts
    turn: int = 0  # the last step in which it prefilled


def _shared_tokens(request: Request) -> int:
    """Return how many tokens a prompt group shares. Each row runs the last one itself, to get its logits."""
    return len(request.prompt) - 1


class Scheduler:
    def __init__(self, waiting: deque[Request], pages: Pages, bank: Bank, max_rows: int) -> None:
        self.waiting, self.pages, self.bank, self.max_rows = waiting, pages, bank, max_rows
        self.rows: dict[Request, Row] = {}  # oldest first
        self.has_owners = False  # Without owners, the queue is never searched.
        # These are the rows of waiting requests, which keep their pages until others need them.
        self._preempted: dict[Request, Row] = {}

    def grow(self) -> None:
        """Give each row room for its next token, and preempt rows if the cache is full."""
        for request, row in list(self.rows.items()):
            while request in self.rows and not self.pages.grow(row.base, request.length):
                if not self._preempted:
                    self._preempt(self._next_to_preempt()[0])
                self.pages.close(self._preempted.popitem()[1].base)

    def admit(self) -> None:
        """Move waiting requests into the batch while there are rows and pages for them."""
        if not self.waiting or (len(self.rows) == self.max_rows and not self.has_owners):
            return
        # One page is reserved for each row that may still grow, or a new row would soon be preempted.
        growing = {r for r, row in self.rows.items() if self.pages.missing(row.base, r.cache_tokens)}
        row_counts, prefilling = self._shares()
        while request := self._next(row_counts, prefilling):
            running = len(self.rows)
            if not self._make_room(request, growing):
                break
            self.waiting.remove(request)
            self.rows[request] = row = self._preempted.pop(request, None) or self._open(request)
            self.pages.grow(row.base, request.length)
            self._hold(row, None if request.condition and request.condition.parts else request.condition)
            if self.pages.missing(row.base, request.cache_tokens):
                growing.add(request)
            row_counts[request.owner] += 1
            # The counts change if it prefills for a prompt group, or if rows were preempted.
            if request.prompt_group is not None or len(self.rows) <= running:
                row_counts, prefilling = self._shares()

    def advance_stage(self, request: Request, row: Row) -> int:
        """Move a row to the condition's stage for its next token, and return the tokens left in it."""
        condition = request.condition
        if condition and condition.parts and (stages := condition.stages(len(request.prompt), request.chat)):
            stage = next((stage for stage in stages if row.cached < stage.span.stop), stages[-1])
            row.forced, row.next_stage = stage.span, ENDLESS if stage is stages[-1] else stage.span.stop
            self._hold(row, stage.condition)
        return row.next_stage - row.cached

    def _hold(self, row: Row, condition: Condition | None) -> None:
        if condition is not row.held:
            self.bank.release(row.held)
            row.held, row.slot = condition, self.bank.acquire(condition)

    def release(self, request: Request) -> None:
        """Free what a finished request holds. The last row of a prompt group hands its prompt to the next."""
        if request in self.rows:
            self._hold(self.rows[request], None)
        if not (row := self.rows.pop(request, None) or self._preempted.pop(request, None)):
            return
        if (
            request.prompt_group is not None
            and row.cached >= _shared_tokens(request)
            and not self._source(request)
        ):
            successors = (other for other in self.waiting if other.prompt_group is request.prompt_group)
            if (successor := next(successors, None)) and successor not in self._preempted:
                self.pages.shrink(row.base, len(successor.prompt))
                self._preempted[successor] = Row(row.base, row.forced, _shared_tokens(successor))
                successor.prompt_logprobs = request.prompt_logprobs
                return
        self.pages.close(row.base)

    def _shares(self) -> tuple[Counter[object], set[object]]:
        """Return how many rows each owner has, and the prompt groups that are still in prefill."""
        rows = self.rows if self.has_owners else {}
        prefilling = {
            r.prompt_group
            for r, row in rows.items()
            if r.prompt_group is not None and row.cached < _shared_tokens(r)
        }
        return Counter(request.owner for request in rows), prefilling

    def _next(self, row_counts: Counter[object], prefilling: set[object]) -> Request | None:
        if not (self.has_owners and self.waiting):
            return self.waiting[0] if self.waiting else None
        best = None
        for request in self.waiting:
            # The rows of a prompt group wait for the one that prefills its prompt.
            if request.prompt_group in prefilling:
                continue
            if not row_counts[request.owner]:
                return request
            if best is None or row_counts[request.owner] < row_counts[best.owner]:
                best = request
        return best

    def _make_room(self, request: Request, growing: set[Request]) -> bool:
        while True:
            is_full, is_preempted = len(self.rows) == self.max_rows, request in self._preempted
            has_pages = self._needs(request) + len(growing) <= self.pages.free
            if not is_full and has_pages and (is_preempted or self.pages.can_open):
                return True
            if not is_full and (preempted := next((r for r in self._preempted if r is not request), None)):
                self.pages.close(self._preempted.pop(preempted).base)
                continue
            if not (self.has_owners and self.rows):
                return False
            newest, most = self._next_to_preempt()
            # Only an owner with two more rows is preempted, or the two would keep preempting each other.
            if most < 2 + sum(other.owner is request.owner for other in self.rows):
                return False
            self._preempt(newest)
            growing.discard(newest)

    def _needs(self, request: Request) -> int:
        """Return how many pages a request needs to join the batch."""
        if request in self._preempted:
            return self.pages.missing(self._preempted[request].base, request.length)
        return pages_for(request.length) - (_shared_tokens(request) // PAGE if self._source(request) else 0)

    def _open(self, request: Request) -> Row:
        if not (source := self._source(request)):
            return Row(self.pages.open(), request.forced)
        other, row = source
        request.prompt_logprobs = other.prompt_logprobs
        return Row(
            self.pages.fork(row.base, _shared_tokens(request)), request.forced, _shared_tokens(request)
        )

    def _source(self, request: Request) -> tuple[Request, Row] | None:
        """Return a row of the request's prompt group that has the prompt cached, if there is one."""
        for rows in (self.rows, self._preempted) if request.prompt_group is not None else ():
            for other, row in rows.items():
                if other.prompt_group is request.prompt_group and row.cached >= _shared_tokens(other):
                    return other, row
        return None

    def _next_to_preempt(self) -> tuple[Request, int]:
        """Return the newest row of the owners that have the most rows, and how many rows that is."""
        row_counts = Counter(request.owner for request in self.rows)
        newest = max(reversed(self.rows), key=lambda request: row_counts[request.owner])
        return newest, row_counts[newest.owner]

    def _preempt(self, request: Request) -> None:
        self._preempted[request] = self.rows.pop(request)
        self._hold(self._preempted[request], None)
        self.waiting.appendleft(request)


def share_prefill(prefilling: dict[Request, Row], budget: int, step: int) -> dict[Request, int]:
    """Return how many tokens each row prefills. Owners take turns, and each serves its oldest rows first."""
    by_owner: dict[object, list[Request]] = defaultdict(list)
    for request in prefilling:
        by_owner[request.owner].append(request)
    owners = sorted(by_owner.values(), key=lambda requests: max(prefilling[r].turn for r in requests))
    counts = dict.fromkeys(prefilling, 0)
    for share in -(-budget // min(len(owners), MAX_SHARES)), budget:  # The second round spends what is left.
        for requests in owners:
            left = min(share, budget)
            for request in requests:
                if left <= 0:
                    break
                row, cost = prefilling[request], ECHO_COST if request.sampling.echo else 1
                more = min(request.length - row.cached - counts[request], -(-left // cost))
                counts[request], row.turn = counts[request] + more, step
                left, budget = left - more * cost, budget - more * cost
    return counts
