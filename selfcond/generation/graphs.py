"""CUDA graphs of the decode step, one for each batch size in a short list."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

StepFunction = Callable[..., Tensor]


def padded_rows(rows: int, most: int) -> int:
    """Powers of two up to 32, then multiples of 32: few graphs, and little waste."""
    return min(most, 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32)


class Graphs:
    """Calls `step` on tensors [..., rows], replaying its recorded launches for a size it has seen."""

    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self.step, self.device = step, device
        self.captures = 0
        self.usable = True  # False once the model is found to wait for the host, as routing to experts may
        self._recorded: dict[int, tuple[list[Tensor], Callable[[], Tensor]]] = {}
        self._pool: object = None
        self._stream: torch.cuda.Stream | None = None  # torch's default one belongs to the first GPU used

    def clear(self) -> None:
        self._recorded.clear()
        self._pool = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = inputs[0].shape[-1]
        if rows not in self._recorded:
            static = [tensor.to(self.device, copy=True) for tensor in inputs]
            if (replay := self._capture(static)) is None:
                self.usable = False
                return self.step(*static)
            self._recorded[rows] = static, replay
            self.captures += 1
        static, replay = self._recorded[rows]
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source, non_blocking=True)
        return replay()

    def _capture(self, static: Sequence[Tensor]) -> Callable[[], Tensor] | None:
        # Running a step again writes the same keys to the same places, so warming up does no harm.
        with torch.cuda.device(self.device):
            side = self._stream = self._stream or torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self.step(*static)  # compiles the kernels
                capturable = _runs_without_waiting(lambda: self.step(*static))
            torch.cuda.current_stream().wait_stream(side)
            if not capturable:
                return None
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                output = self.step(*static)
            self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _runs_without_waiting(work: Callable[[], object]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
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
