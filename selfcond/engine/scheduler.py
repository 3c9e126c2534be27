"""Which requests have a row of the batch and pages of the cache, and how many prompt tokens each reads.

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


@dataclass
class Row:
    base: int  # its first address in the cache
    forced: range  # the positions that its condition acts on
    cached: int = 0  # tokens; they serve no row but those of its stem
    held: Condition | None = None  # its condition, or the present stage of one that has parts
    slot: int = UNFORCED  # of `held`
    next_stage: int = ENDLESS  # the position from which it has to hold another
    turn: int = 0  # the last step in which it read some of its prompt


def shared_tokens(request: Request) -> int:
    """Each row of a stem reads the prompt's last token itself, and so has logits to draw from."""
    return len(request.prompt) - 1


class Scheduler:
    def __init__(self, waiting: deque[Request], pages: Pages, bank: Bank, max_rows: int) -> None:
        self.waiting, self.pages, self.bank, self.max_rows = waiting, pages, bank, max_rows
        self.rows: dict[Request, Row] = {}  # oldest first
        self.has_owners = False  # until then, the queue is never searched
        self._parked: dict[Request, Row] = {}  # of waiting requests; kept until their pages are needed

    def grow(self) -> None:
        """Give each row room for its next token. Where there is none, a row waits to start again."""
        for request, row in list(self.rows.items()):
            while request in self.rows and not self.pages.grow(row.base, request.length):
                if not self._parked:
                    self._park(self._richest()[0])
                self.pages.close(self._parked.popitem()[1].base)

    def admit(self) -> None:
        if not self.waiting or (len(self.rows) == self.max_rows and not self.has_owners):
            return
        # A page is left for each row that may come to need one, or a newcomer would soon be sent back.
        growing = {r for r, row in self.rows.items() if self.pages.lacking(row.base, r.cache_tokens)}
        held, reading = self._shares()
        while request := self._next(held, reading):
            running = len(self.rows)
            if not self._make_room(request, growing):
                break
            self.waiting.remove(request)
            self.rows[request] = row = self._parked.pop(request, None) or self._open(request)
            self.pages.grow(row.base, request.length)
            self._hold(row, None if request.condition and request.condition.parts else request.condition)
            if self.pages.lacking(row.base, request.cache_tokens):
                growing.add(request)
            held[request.owner] += 1
            if (
                request.stem is not None or len(self.rows) <= running
            ):  # it may read a prompt, or rows were parked
                held, reading = self._shares()

    def follow(self, request: Request, row: Row) -> int:
        """Give a row the stage that its next token is in. Returns how many tokens it may read under that."""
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
        """Free what an ended request holds. The last row to hold a stem's prompt hands it to the next."""
        if request in self.rows:
            self._hold(self.rows[request], None)
        if not (row := self.rows.pop(request, None) or self._parked.pop(request, None)):
            return
        if request.stem is not None and row.cached >= shared_tokens(request) and not self._source(request):
            heirs = (other for other in self.waiting if other.stem is request.stem)
            if (heir := next(heirs, None)) and heir not in self._parked:
                self.pages.shrink(row.base, len(heir.prompt))
                self._parked[heir] = Row(row.base, row.forced, shared_tokens(heir))
                heir.prompt_logprobs = request.prompt_logprobs
                return
        self.pages.close(row.base)

    def _shares(self) -> tuple[Counter[object], set[object]]:
        """How many rows each owner has, and the stems whose prompts are still being read."""
        rows = self.rows if self.has_owners else {}
        reading = {r.stem for r, row in rows.items() if r.stem is not None and row.cached < shared_tokens(r)}
        return Counter(request.owner for request in rows), reading

    def _next(self, held: Counter[object], reading: set[object]) -> Request | None:
        if not (self.has_owners and self.waiting):
            return self.waiting[0] if self.waiting else None
        best = None
        for request in self.waiting:
            # The rows of a stem wait for the one that reads its prompt.
            if request.stem in reading:
                continue
            if not held[request.owner]:
                return request
            if best is None or held[request.owner] < held[best.owner]:
                best = request
        return best

    def _make_room(self, request: Request, growing: set[Request]) -> bool:
        while True:
            is_full, is_parked = len(self.rows) == self.max_rows, request in self._parked
            has_pages = self._needs(request) + len(growing) <= self.pages.free
            if not is_full and has_pages and (is_parked or self.pages.can_open):
                return True
            if not is_full and (parked := next((r for r in self._parked if r is not request), None)):
                self.pages.close(self._parked.pop(parked).base)
                continue
            if not (self.has_owners and self.rows):
                return False
            newest, held = self._richest()
            if held < 2 + sum(other.owner is request.owner for other in self.rows):  # they would only swap
                return False
            self._park(newest)
            growing.discard(newest)

    def _needs(self, request: Request) -> int:
        """Pages, to join the batch."""
        if request in self._parked:
            return self.pages.lacking(self._parked[request].base, request.length)
        return pages_for(request.length) - (shared_tokens(request) // PAGE if self._source(request) else 0)

    def _open(self, request: Request) -> Row:
        if not (source := self._source(request)):
            return Row(self.pages.open(), request.forced)
        other, row = source
        request.prompt_logprobs = other.prompt_logprobs
        return Row(self.pages.fork(row.base, shared_tokens(request)), request.forced, shared_tokens(request))

    def _source(self, request: Request) -> tuple[Request, Row] | None:
        """A row of the request's stem that holds its prompt."""
        for rows in (self.rows, self._parked) if request.stem is not None else ():
            for other, row in rows.items():
                if other.stem is request.stem and row.cached >= shared_tokens(other):
                    return other, row
        return None

    def _richest(self) -> tuple[Request, int]:
        """The newest row of those whose owners have the most, and how many that is."""
        held = Counter(request.owner for request in self.rows)
        newest = max(reversed(self.rows), key=lambda request: held[request.owner])
        return newest, held[newest.owner]

    def _park(self, request: Request) -> None:
        self._parked[request] = self.rows.pop(request)
        self._hold(self._parked[request], None)
        self.waiting.appendleft(request)


MOST_SHARES = 4  # in a step; shorter chunks would leave attention's tiles part empty
ECHO_COST = 2  # a token that is scored also goes through the LM head


def share_prefill(reading: dict[Request, Row], budget: int, step: int) -> dict[Request, int]:
    """How many tokens each row reads. Owners take turns, and each spends its share on its oldest rows."""
    by_owner: dict[object, list[Request]] = defaultdict(list)
    for request in reading:
        by_owner[request.owner].append(request)
    owners = sorted(by_owner.values(), key=lambda requests: max(reading[r].turn for r in requests))
    counts = dict.fromkeys(reading, 0)
    for share in -(-budget // min(len(owners), MOST_SHARES)), budget:  # then what the others left over
        for requests in owners:
            left = min(share, budget)
            for request in requests:
                if left <= 0:
                    break
                row, cost = reading[request], ECHO_COST if request.sampling.echo else 1
                more = min(request.length - row.cached - counts[request], -(-left // cost))
                counts[request], row.turn = counts[request] + more, step
                left, budget = left - more * cost, budget - more * cost
    return counts
