"""One test for each private name of torch, transformers and accelerate that selfcond relies on."""

import ast
import inspect
import re
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from huggingface_hub.errors import HfHubHTTPError
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, MambaConfig, MambaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.llama4.modeling_llama4 import Llama4TextAttention

from selfcond.engine.attention import RECURRENT_LAYERS
from selfcond.model import private_api
from selfcond.model.patching import patch
from tests.models import tiny_model

IDS = torch.tensor([[1, 2, 3]])


def test_orig_mod():
    layer = nn.Linear(2, 2, bias=False)
    wrapper = torch.compile(layer, backend="eager")
    assert private_api.uncompiled(wrapper) is private_api.uncompiled(layer) is layer
    assert private_api.is_compile_wrapper(wrapper) and not private_api.is_compile_wrapper(layer)
    assert list(map(private_api.uncompiled_name, nn.Sequential(wrapper).state_dict())) == ["0.weight"]


def test_parameters():
    layer = nn.Linear(2, 1, bias=False)
    assert private_api.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    with ExitStack() as stack:
        patch(stack, layer, private_api.PARAMETERS_ATTRIBUTE, {"weight": torch.ones(1, 2), "bias": None})
        assert layer(torch.ones(2)).item() == 2


def test_buffers():
    norm = nn.BatchNorm1d(2)
    assert private_api.own_buffers(norm) == dict(norm.named_buffers()) != {}


def test_forward_hooks_and_forward_pre_hooks():
    layer, calls = nn.Identity(), []
    layer.register_forward_pre_hook(before := lambda *_: calls.append("before"))
    layer.register_forward_hook(after := lambda *_: calls.append("after"))
    assert list(private_api.forward_pre_hooks(layer).values()) == [before]
    assert list(private_api.forward_hooks(layer).values()) == [after]
    with ExitStack() as stack:
        for name in private_api.HOOK_ATTRIBUTES:
            patch(stack, layer, name, OrderedDict())
        layer(IDS)
    assert not calls


def test_global_forward_hooks():
    with register_module_forward_pre_hook(print), register_module_forward_hook(repr):
        assert private_api.global_hooks() == [print, repr]
    assert private_api.global_hooks() == []


def test_hf_hook():
    layer, hook = nn.Identity(), ModelHook()
    assert private_api.accelerate_hook(layer) is None
    assert private_api.accelerate_hook(add_hook_to_module(layer, hook)) is hook


def test_mode_stacks_and_python_dispatch():
    seen = []

    class Recording(private_api.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with BaseTorchFunctionMode() as first, Recording() as second:
        assert private_api.active_modes()[-2:] == [first, second]
        IDS.neg()
    assert seen == [torch.ops.aten.neg.default]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="the reference is Linux's list of CPU flags")
def test_is_avx512_bf16_supported():
    assert private_api.cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_call_impl():
    layer, called = nn.Identity(), []
    layer.register_forward_pre_hook(
        lambda *_: called.extend(private_api.called_module(info.frame) for info in inspect.stack(0))
    )
    layer(IDS)
    assert layer in called and called[0] is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_frames_recompute_fn_and_ctx(reentrant):
    runs = []

    def square(x):
        frames = list(private_api.checkpoint_frames())
        has_node = any(private_api.checkpoint_node(frame) is not None for frame in frames)
        runs.append((bool(frames), any(map(private_api.is_recomputing, frames)), has_node))
        return x * x

    checkpoint(square, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert runs == [(True, False, reentrant), (True, True, reentrant)]
    assert not list(private_api.checkpoint_frames())


def test_gradient_checkpointing_func():
    model, calls = tiny_model("llama").train(), []
    model.gradient_checkpointing_enable()
    block = model.model.layers[0]
    assert private_api.CHECKPOINT_ATTRIBUTE in vars(block)
    setattr(block, private_api.CHECKPOINT_ATTRIBUTE, lambda run, *args: calls.append(run) or run(*args))
    model(IDS, use_cache=False)
    assert len(calls) == 1


def test_attn_implementation():
    config = LlamaConfig(attn_implementation="eager")
    assert private_api.attention_implementation(config) == "eager"
    vars(config)[private_api.ATTENTION_ATTRIBUTE] = "ours"
    assert private_api.attention_implementation(config) == "ours"


def test_name_or_path():
    assert LlamaConfig(name_or_path="named").to_dict()[private_api.NAME_ATTRIBUTE] == "named"


def test_supports_attention_backend():
    assert private_api.supports_attention_backend(tiny_model("llama"))
    assert not private_api.supports_attention_backend(tiny_model("bloom"))


def test_is_stateful(model):
    mamba = MambaForCausalLM(MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1))
    assert not private_api.is_stateful(model)
    if not private_api.is_stateful(mamba):  # Later versions have no such mark, so the layers must show it.
        assert all(re.search(RECURRENT_LAYERS, kind) for kind in mamba.config.layer_types)
        assert not [name for name in dir(mamba) if "stateful" in name]


def test_update_model_kwargs_for_generation(model):
    arguments = {"attention_mask": torch.ones_like(IDS), "use_cache": True}
    following = private_api.next_generation_arguments(model, model(IDS, **arguments), arguments)
    assert following["attention_mask"].shape == (1, 4)
    assert [value.get_seq_length() for value in following.values() if hasattr(value, "layers")] == [3]


def test_get_seq_length_in_an_attention_layer():
    llama4, llama = map(object.__new__, (Llama4TextAttention, LlamaAttention))
    assert private_api.measured_cache_argument(llama4) in inspect.signature(llama4.forward).parameters
    assert private_api.measured_cache_argument(llama) is None


def test_raise_exceptions_for_missing_entries(tmp_path):
    (tmp_path / "here.json").touch()
    assert private_api.optional_file(str(tmp_path), "here.json", None) == str(tmp_path / "here.json")
    assert private_api.optional_file(str(tmp_path), "absent.json", None) is None


def test_raise_exceptions_for_connection_errors(monkeypatch):
    def failing(*args, **kwargs):
        raise HfHubHTTPError("The hub is down.", response=MagicMock())

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # in case the next patch misses
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", failing)
    assert private_api.optional_file("nobody/nothing", "config.json", None) is None
    with pytest.raises(OSError, match="connect"):
        private_api.optional_file("nobody/nothing", "config.json", None, raises_http_errors=True)


# These belong to Python, to the format of datasets, to the names of torch's operators, or to our kernels.
ALLOWED = {
    "_asdict",
    "_fields",
    "_replace",
    "_current_frames",
    "_exit",
    "_ArgumentGroup",
    "_SubParsersAction",
}
ALLOWED |= {"_type", "_to_copy", "_unsafe_view", "_checksum"}


def test_no_other_module_uses_a_private_name_that_selfcond_does_not_define():
    """The vLLM plugin is left out, because it accepts only the one version of vLLM that it is tested with."""
    own = Path(private_api.__file__)
    defined, used = set(ALLOWED), set()
    for path in own.parents[1].rglob("*.py"):
        if path == own or path.parent.name == "vllm":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    defined.add(name)
                case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                    used.add((path.name, name))
                case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                    used.update((path.name, part) for part in name.split("."))
    defined -= set(re.findall(r'[."](_[a-z]\w+)', own.read_text(encoding="utf-8")))
    foreign = {
        (file, name) for file, name in used if re.fullmatch(r"_[A-Za-z]\w+", name) and name not in defined
    }
    assert not foreign, "move these uses to selfcond/model/private_api.py"
