"""The pretend GPU catches what it claims to."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from selfcond_kernels.overwrite import overwrite_, overwrite_op
from tests.kernels.backends import captured
from tests.kernels.test_overwrite import by_rows, conditions


def test_mixed_devices_are_refused_in_any_thread(pretend_gpu):
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0))[1:].device == torch.device("cuda:0") and x.cpu().is_cpu
    with pytest.raises(RuntimeError, match="same device"), ThreadPoolExecutor() as pool:
        pool.submit(lambda: x + torch.ones(3)).result()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[x.long()]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(ValueError, match="given a CPU tensor"):
        overwrite_(torch.ones(8, 30), *conditions(8, 30), backend="triton")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_host_syncs_are_listed(pretend_gpu, mode):
    x = torch.ones(3, device="cuda")
    waiting = [
        x.tolist,
        x.cpu,
        x.nonzero,
        x.unique,
        lambda: bool(x[0]),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x.repeat_interleave(x.long()),
        lambda: torch.tensor([1], device="cuda"),
        lambda: torch.empty(3).copy_(x, non_blocking=True),
        torch.cuda.current_stream().record_event().synchronize,
    ]
    queued = [
        lambda: x[x.long()],
        lambda: torch.ones(3).to("cuda", non_blocking=True),
        lambda: torch.empty(3, pin_memory=True).copy_(x, non_blocking=True),
    ]
    for number, work in enumerate(waiting + queued):
        with mode(), pretend_gpu.watch() as seen:
            work()
        assert len(seen.syncs) == (work in waiting), number
        assert all("test_pretend_gpu.py" in call.where for call in seen.syncs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_launches_are_counted_and_attributed(pretend_gpu, mode):
    layer, tables = torch.nn.Linear(4, 30).to("cuda"), conditions(8, 30, "cuda")
    with mode(), pretend_gpu.watch() as seen:
        z = layer(torch.empty(2, 4, 4, device="cuda").fill_(1).float().contiguous()).view(8, 30)
        overwrite_op(z, *tables, None)
        z.T.reshape(-1)
        torch.ones(3).sum()
    assert seen.launches.names == ["fill_", "addmm", "overwrite_kernel", "clone"]
    assert seen.launches.within("Linear.forward").names == ["addmm"]


def test_a_graph_runs_only_when_replayed_and_on_the_recorded_addresses(pretend_gpu):
    count, tables = torch.zeros(8, 30, device="cuda"), conditions(8, 30, "cuda")

    def work():
        z = count.add_(1) * 2
        overwrite_(z, *tables)
        return z

    graph, z = captured(work)
    assert count.eq(1).all() and z.isnan().all()
    for table, new in zip(tables, conditions(8, 30, seed=1), strict=True):
        table.copy_(new)
    graph.replay()
    assert torch.equal(z.cpu(), by_rows(torch.full((8, 30), 4.0), *conditions(8, 30, seed=1)))
    assert graph.launches.names == ["add_", "mul", "overwrite_kernel"]
    count.data = torch.zeros_like(count)
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()
    with pytest.raises(RuntimeError, match="capturing"):
        captured(count.tolist)


def test_nothing_is_left_behind():
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU")
    pretending = pytest.importorskip("tests.pretend_gpu").pretending
    before = dict(vars(torch.cuda))
    with pretending():
        x = torch.ones(3, device="cuda")
    assert x.is_cpu and dict(vars(torch.cuda)) == before
    with pretending():
        assert x.is_cpu
