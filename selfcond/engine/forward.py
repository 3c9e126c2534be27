"""One forward pass of the decode loop, run directly or replayed from a CUDA graph."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.engine.attention import stepping
from selfcond.engine.lean.execution import LeanBlocks
from selfcond.engine.step import Chunk, KVCache, Shape, Step
from selfcond.errors import SelfcondWarning
from selfcond.model.anatomy import input_device

EAGER_STEPS = 2  # A capture is slow, so a step with prompts gets a graph only once its shape recurs.


def graph_shape(shape: Shape, max_rows: int, tile: int) -> Shape:
    """Round a step's shape up to that of a CUDA graph, so that few graphs are needed and little is wasted."""
    if not shape.tiles:
        rows = min(max_rows, _round_up(shape.rows, 32))
        return Shape(rows, rows, 0)
    tokens = max(16, _round_up(shape.tokens, 256))
    # Each row, and the padding, may leave one tile partly empty.
    return Shape(tokens, min(tokens, max_rows), min(tokens, tokens // tile + max_rows + 1))


def _round_up(count: int, step: int) -> int:
    """Round up to a power of two until `step`, and to a multiple of `step` beyond it."""
    return 1 << (count - 1).bit_length() if count <= step else -(-count // step) * step


class Graphs:
    """Captures a CUDA graph for each shape of step, and replays it.

    `capturable` records, for each kind of step, whether the model runs it without synchronizing with the
    host. It is kept with the model, so that each kind is tried only once.
    """

    def __init__(self, device: torch.device, max_rows: int, capturable: dict[object, bool]) -> None:
        self.device, self.max_rows, self._capturable = device, max_rows, capturable
        self.captures = 0
        # It becomes False if the model synchronizes with the host, as a mixture of experts may.
        self.usable = True
        self._recorded: dict[object, Callable[[], Tensor]] = {}
        self._asked: Counter[object] = Counter()
        self._logits: Tensor | None = None  # All graphs share this output, to save memory.
        self._pool: object = None
        # torch's default capture stream belongs to the first GPU that was used.
        self._stream: torch.cuda.Stream | None = None

    def clear(self) -> None:
        self._recorded.clear()
        self._pool = None

    def should_replay(self, shape: Shape, is_forced: bool) -> bool:
        """Whether a prefill step already has a graph, or has now occurred often enough to get one."""
        self._asked[key := (shape, is_forced)] += 1
        return key in self._recorded or self._asked[key] > EAGER_STEPS

    def run(self, shape: Shape, is_forced: bool, step: Callable[[], Tensor]) -> Tensor:
        """Return the logits of `step`, by its graph if possible. They are valid until the next call."""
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


class Forward:
    """Runs a model on the concatenated tokens of many rows. The model must be set to our attention."""

    def __init__(self, model: PreTrainedModel, cache: KVCache, lean: LeanBlocks) -> None:
        self.model, self.cache, self.lean, self.device = model, cache, lean, input_device(model)
        self.step: Step  # the pass that is running; the forced sites read its slots
        self._steps: dict[Shape, Step] = {}  # for the shapes that recur

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return logits [chunks, vocabulary]. Only the last token of each chunk goes through the LM head."""
        shape = Shape.of(chunks, self.cache.tile)
        step = Step(self.cache, shape, self.device) if shape.tiles else self._step(shape)
        return self._run(step.fill(chunks), is_taped=not shape.tiles and self.device.type == "cpu")

    def logits_at(self, chunks: Sequence[Chunk], tokens: Sequence[int]) -> Tensor:
        """Return logits [tokens, vocabulary] at the given indices into the chunks' concatenated tokens."""
        step = Step(self.cache, Shape.of(chunks, self.cache.tile), self.device).fill(chunks)
        step.last = torch.tensor(tokens, dtype=torch.int32).to(self.device, non_blocking=True)
        logits = self._run(step)
        return logits if step.shape.tiles else logits[step.last.to(logits.device)]

    def replayed(
        self,
        graphs: Graphs,
        shape: Shape,
        chunks: Sequence[Chunk],
        spare_base: int,
        is_forced: bool,
        sampled: Tensor | None = None,
    ) -> Tensor:
        """Compute `logits` with the CUDA graph for `shape`. The padding tokens are cached at `spare_base`.

        `sampled` holds tokens that are still on the device. With it, the chunks' ids are indices into it.
        """
        if chunks and shape.tiles and not graphs.should_replay(shape, is_forced):
            return self.logits(chunks)
        padding = shape.tokens - sum(len(chunk.ids) for chunk in chunks)
        most = self.cache.tile if shape.tiles else 1
        spare = [Chunk([0] * min(most, left), 0, spare_base) for left in range(padding, 0, -most)]
        step = self._step(shape).fill([*chunks, *spare])
        if sampled is not None:
            step.ids.copy_(sampled[step.ids].clamp_(min=0))  # A token of -1 means that its row has failed.
        logits = graphs.run(shape, is_forced, lambda: self._run(step))
        if not graphs.usable:
            warn_of_no_graphs(f"{type(self.model).__name__} makes the CPU wait for the GPU in every step")
        return logits[: len(chunks)]

    def _step(self, shape: Shape) -> Step:
        if shape not in self._steps:
            self._steps[shape] = Step(self.cache, shape, self.device)
        return self._steps[shape]

    def _run(self, step: Step, is_taped: bool = False) -> Tensor:
        self.step = step
        with self.lean.running(step, is_taped), stepping(step):
            # Lean blocks and forced sites have patched their `forward`, so this call runs them.
            return self.model(
                input_ids=step.ids[None].long(),
                position_ids=step.positions[None].long(),
                logits_to_keep=step.last if step.shape.tiles else 0,
                use_cache=False,
                return_dict=True,
            ).logits[0]


def warn_of_no_graphs(reason: str) -> None:
    warnings.warn(
        f"CUDA graphs are off, so steps are slower, because {reason}", SelfcondWarning, stacklevel=2
    )
