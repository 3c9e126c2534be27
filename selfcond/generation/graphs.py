"""CUDA graphs of the loop's steps, one for each number of tokens in a short list."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from selfcond.model.steps import Shape

EAGER_STEPS = 2  # a capture runs its step so many more times, which a few prompts would not repay


def graph_shape(shape: Shape, max_rows: int, tile: int) -> Shape:
    """The shape of the graph that serves a step. There are few graphs, and little waste."""
    if not shape.tiles:
        rows = min(max_rows, _round_up(shape.rows, 32))
        return Shape(rows, rows, 0)
    tokens = max(16, _round_up(shape.tokens, 256))
    # Each row, and the padding, may leave one tile part empty.
    return Shape(tokens, min(tokens, max_rows), min(tokens, tokens // tile + max_rows + 1))


def _round_up(count: int, step: int) -> int:
    """Powers of two up to `step`, then its multiples."""
    return 1 << (count - 1).bit_length() if count <= step else -(-count // step) * step


class Graphs:
    """Runs a step that gives logits, by replaying the launches that were recorded for its shape.

    `capturable` says of each kind of step whether the model runs it without waiting for the host. It is kept
    with the model, so that each kind is tried once, and not for every shape in every engine.
    """

    def __init__(self, device: torch.device, max_rows: int, capturable: dict[object, bool]) -> None:
        self.device, self.max_rows, self._capturable = device, max_rows, capturable
        self.captures = 0
        self.usable = True  # False once the model is found to wait for the host, as routing to experts may
        self._recorded: dict[object, Callable[[], Tensor]] = {}
        self._asked: Counter[object] = Counter()
        self._logits: Tensor | None = None  # all graphs write here, or each would hold a copy of its own
        self._pool: object = None
        self._stream: torch.cuda.Stream | None = None  # torch's default one belongs to the first GPU used

    def clear(self) -> None:
        self._recorded.clear()
        self._pool = None

    def repays(self, shape: Shape, is_forced: bool) -> bool:
        """Whether a step with prompts has a graph, or has now come often enough to get one."""
        self._asked[key := (shape, is_forced)] += 1
        return key in self._recorded or self._asked[key] > EAGER_STEPS

    def run(self, shape: Shape, is_forced: bool, step: Callable[[], Tensor]) -> Tensor:
        """The result is valid until the next call."""
        if (key := (shape, is_forced)) not in self._recorded:
            # A model's own code may take another branch for a single token.
            kind = shape.tokens == 1, bool(shape.tiles), is_forced
            if (replay := self._capture(lambda: self._keep(step()), kind)) is None:
                self.usable = False
                return step()
            self._recorded[key] = replay
            self.captures += 1
        return self._recorded[key]()

    def _keep(self, logits: Tensor) -> Tensor:
        if self._logits is None:
            self._logits = logits.new_empty(self.max_rows, logits.shape[1])
        return self._logits[: len(logits)].copy_(logits)

    def _capture(self, step: Callable[[], Tensor], kind: object) -> Callable[[], Tensor] | None:
        if self._capturable.get(kind) is False:
            return None
        # Running a step again writes the same keys to the same places, so warming up does no harm.
        with torch.cuda.device(self.device):
            side = self._stream = self._stream or torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()  # compiles the kernels
                if kind not in self._capturable:
                    self._capturable[kind] = _runs_without_waiting(step)
            torch.cuda.current_stream().wait_stream(side)
            if not self._capturable[kind]:
                return None
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                output = step()
            self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _runs_without_waiting(work: Callable[[], object]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return True
