"""An engine gives the right text, or a clear error, when its model or its caller does something unusual."""

import threading

import pytest
import torch
from torch.nn.utils import prune

from selfcond import Request, SelfcondError, open_engine
from selfcond.generation.generate import complete
from selfcond_kernels import threads
from selfcond_kernels.linear import HAS_KERNEL
from tests.engine.test_lean import GREEDY, everywhere, is_right, lean_blocks, on_gpu, unsettled
from tests.generation.test_generate import ids
from tests.models import plain_greedy

needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="the C++ kernels are not built")


def test_an_engine_refuses_to_run_after_its_block():
    model = unsettled("llama")
    with open_engine(model) as engine:
        later = engine.run([Request(ids(5), 3, everywhere(model))])  # nothing runs until it is read
        engine.submit(Request(ids(5), 3))
    for use in (lambda: list(later)), engine.step, engine.capture, engine.plain:
        with pytest.raises(SelfcondError, match="closed"):
            use()


def test_a_request_runs_once():
    with open_engine(unsettled("llama")) as engine:
        engine.submit(request := Request(ids(5), 3))
        for _ in range(4):  # waiting, running and finished
            with pytest.raises(SelfcondError, match="a new Request"):
                engine.submit(request)
            engine.step()
    with open_engine(unsettled("llama")) as engine, pytest.raises(SelfcondError, match="a new Request"):
        engine.submit(request)
    assert len(request.tokens) == 3


@pytest.mark.parametrize("name", ["model.norm", "model.layers.1"])
def test_a_hook_may_keep_what_a_lean_block_hands_on(name):
    model, kept = unsettled("llama", num_hidden_layers=3), []
    model.get_submodule(name).register_forward_pre_hook(lambda _, x: kept.append((x[0], x[0].clone())))
    with open_engine(model) as engine:
        kept.clear()
        list(engine.run([Request(ids(5), 4)]))
    assert len(kept) == 4 and all(torch.equal(*pair) for pair in kept)


def test_a_layer_whose_hook_computes_its_weight_is_not_stale():
    model = unsettled("llama")
    layer = prune.l1_unstructured(model.model.layers[0].mlp.down_proj, "weight", 0.3)
    assert is_right(model, count=2)
    layer.weight_orig.data.neg_()  # as a training step or load_state_dict does
    assert is_right(model)


def test_an_activation_with_code_of_the_users_own_is_never_lean():
    class Switched(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.silu(x) * factor

    model, factor = unsettled("llama"), 1
    for block in model.model.layers:
        block.mlp.act_fn = Switched()
    assert lean_blocks(model) == 0
    factor = -1
    assert is_right(model)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_function_that_a_module_holds_is_followed(has_run):
    model = unsettled("llama", hidden_act="gelu")
    assert not has_run or is_right(model, count=2)
    model.model.layers[1].mlp.act_fn.act = torch.tanh
    assert is_right(model)


@needs_kernel
def test_blocks_are_lean_whatever_torchs_default_dtype(request):
    model = unsettled("llama")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    assert lean_blocks(model) == 2 and is_right(model)


@needs_kernel
def test_tapes_keep_the_weights_that_they_read():
    model = unsettled("qwen2")
    expected = plain_greedy(model, ids(5), 12)
    with open_engine(model, steps=1) as engine:
        engine.submit(request := Request(ids(5), 12, None, GREEDY))
        engine.step(), engine.step()
        junk = []
        for weight in model.model.layers.parameters():
            weight.data = weight.data.clone()  # as `to` does
            junk.append(torch.full_like(weight, torch.nan))  # it takes any freed memory
        list(engine.run([]))
    assert request.tokens == expected


@needs_kernel
def test_a_step_in_another_thread_leaves_the_first_threads_scratch_alone():
    model = unsettled("llama")
    with open_engine(model) as engine:
        engine.submit(request := Request(ids(5), 8, None, GREEDY))
        engine.step(), engine.step()
        scratch = threads._caller.scratch.numpy()
        scratch[:] = 7  # this thread may be running another model by now
        (other := threading.Thread(target=lambda: list(engine.run([])))).start()
        other.join()
        assert (scratch == 7).all()
    assert request.tokens == plain_greedy(model, request.prompt, 8)


def test_a_prompt_that_comes_once_is_not_captured(pretend_gpu):
    plain, model = on_gpu()
    complete(model, [request := Request(ids(3), 1, None, GREEDY)])
    assert not pretend_gpu.graphs and request.tokens == plain_greedy(plain, request.prompt, 1)


def test_two_engines_may_close_in_the_order_that_they_opened():
    first, second = open_engine(unsettled("llama")), open_engine(unsettled("llama"))
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(1)) == 1


def test_nan_stays_in_its_row_and_out_of_the_rows_that_get_its_pages():
    model = unsettled("llama")
    model.model.embed_tokens.weight.data[255] = torch.nan
    prompts = [[255] * 40, [1] * 5, [2, 255], [3] * 35, [4]]
    requests = [Request(prompt, 4, None, GREEDY) for prompt in prompts]
    with open_engine(model, max_rows=2, cache_tokens=96) as engine:
        list(engine.run(requests))
    for request in requests:
        assert request.tokens == ([] if 255 in request.prompt else plain_greedy(model, request.prompt, 4))


def test_a_bias_may_be_a_strided_view():
    model = unsettled("qwen2")
    model.model.layers[0].self_attn.q_proj.bias = torch.nn.Parameter(torch.randn(64)[::2])
    assert is_right(model, count=4)
