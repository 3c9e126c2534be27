"""A pretend GPU, which runs the CUDA branches on a CPU with real values. The fixture is `pretend_gpu`.

    def test_a_step(pretend_gpu):
        model = tiny_model("llama").to("cuda")
        with pretend_gpu.watch() as seen:
            ...
        assert len(seen.syncs) == 1
        assert len(seen.launches.within("LlamaDecoderLayer.forward")) <= 32
        assert pretend_gpu.graphs[-1].replays and len(pretend_gpu.graphs[-1].launches) < 50

Tensors stay in host memory, but say that they are on cuda:0, in every thread that the test starts. Mixing
devices raises, as does waiting for the device while capturing. Any Triton kernel runs under the interpreter.

A launch is a Triton kernel, a copy, a graph's replay, or a torch op that computes on the device. An op that
takes CUDA several kernels, such as a sort, counts once. Races between streams, and times, cannot be seen.
`torch.cuda.is_available()` stays false, since libraries remember the answer.
"""

from tests.pretend_gpu.runtime import pretending

__all__ = ["pretending"]
