"""Dividing a step's budget of prompt tokens among the rows that have some to read."""

from collections import defaultdict

from selfcond.generation.request import Request
from selfcond.generation.schedule import Row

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
