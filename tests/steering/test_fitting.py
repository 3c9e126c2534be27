"""Fitted shifts, checked against plain hooks and plain autograd on one example at a time."""

from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import selfcond
from selfcond import perplexity
from selfcond.steering import fitting
from selfcond.steering.fitting import TARGETS, Example, Fitter, teacher_targets
from tests.models import EOS, plain_hooks, snapshot, tiny_model

EXAMPLES = [
    Example([9, 8, 7, 6, 5, 4, 20], [30, 31, 32, EOS]),
    Example([9, 8, 7, 6, 5, 4, 21, 22, 23], [33], 3.0),
    Example([9, 8, 7, 6, 5, 4], list(range(40, 52)), 0.5),
]
MODELS = {
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 4},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def plain_loss(model, condition, extra=None):
    """`extra` [sites, width] is added to the shifts, so that it takes their gradient."""
    total = 0
    for prompt, reply, weight, _ in EXAMPLES:
        first, ids = len(prompt) - 1, torch.tensor([prompt + reply])
        start = first if condition.positions == "reply" else 0
        shifted = (torch.arange(ids.shape[1]) >= start)[:, None]
        with plain_hooks(model, condition, start), ExitStack() as stack:
            for layer, shift in zip(condition.layers, () if extra is None else extra, strict=False):
                hook = lambda module, args, z, more=shifted * shift: z + more  # noqa: E731
                stack.enter_context(model.get_submodule(layer).register_forward_hook(hook))
            logits = model(ids, use_cache=False).logits[0, first:-1]
        total += weight * F.cross_entropy(logits.float(), torch.tensor(reply), reduction="sum")
    return total / sum(weight * len(reply) for _, reply, weight, _ in EXAMPLES)


@pytest.mark.parametrize(
    ("family", "positions", "is_split"),
    [(family, "reply", True) for family in MODELS] + [("gpt2", "all", False), ("llama", "reply", False)],
)
def test_loss_and_gradient_are_those_under_plain_hooks(family, positions, is_split, monkeypatch):
    if is_split:
        monkeypatch.setattr(perplexity, "MAX_LOGITS", 5 * 258)
        monkeypatch.setattr(fitting, "MAX_TOKENS", 26)
    model = tiny_model(family, **MODELS[family])
    fitter = Fitter(model, [0, 1], positions)
    first = fitter.fit(EXAMPLES, 4)[0]
    condition = fitter.condition()
    assert len(condition.layers) == 2 and (condition.scale == 1).all()

    extra = torch.zeros(2, 32, requires_grad=True)
    expected = plain_loss(model, condition, extra)
    assert fitter.fit(EXAMPLES, 1) == pytest.approx([expected.item()], rel=1e-5)
    assert expected < first
    (gradient,) = torch.autograd.grad(expected, extra)
    error = fitter._relative.grad / fitter._sizes - gradient
    assert (error.norm(dim=1) < 0.02 * gradient.norm(dim=1)).all()  # The backward pass may be in bf16.


def test_the_saved_condition_makes_the_model_give_the_reply(tokenizer, tmp_path):
    model, prompt, reply = tiny_model("llama"), [5, 6, 7], [70] * 3
    fitter = Fitter(model, [0, 1])
    fitter.fit([Example(prompt, reply)], 20, learning_rate=0.2)
    fitter.condition("letters").save(tmp_path / "letters.parquet")
    conditions = [None, selfcond.load_condition(tmp_path / "letters.parquet")]
    plain, steered = selfcond.generate(model, tokenizer, [prompt] * 2, conditions, 3, 0, details=True)
    assert list(steered.tokens) == reply != list(plain.tokens)


def test_tokens_to_avoid_add_their_unlikelihood_and_block_0_is_no_default():
    model, (prompt, reply, *_), avoided = tiny_model("llama"), EXAMPLES[0], [3, 50, 51]
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    unlikelihood = -torch.log(1 - logits.softmax(1)[:, avoided].sum(1)).mean()
    expected = F.cross_entropy(logits, torch.tensor(reply)) + fitting.AVOIDED_WEIGHT * unlikelihood
    fitter = Fitter(model)
    assert fitter.fit(EXAMPLES[:1], 1, avoided=avoided) == pytest.approx([expected.item()], rel=1e-5)
    assert list(fitter.condition().layers) == ["model.layers.1.mlp.down_proj"]


def test_each_token_may_have_a_weight_of_its_own():
    model, (prompt, reply, *_), weights = tiny_model("llama"), EXAMPLES[0], [1.0, 4.0, 0.0, 2.0]
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    expected = F.cross_entropy(logits, torch.tensor(reply), reduction="none") @ torch.tensor(weights) / 7
    assert Fitter(model).fit([Example(prompt, reply, weights)], 1) == pytest.approx(
        [expected.item()], rel=1e-5
    )


def test_a_teachers_likeliest_tokens_can_be_the_targets(monkeypatch):
    monkeypatch.setattr(perplexity, "MAX_LOGITS", 5 * 258)
    model, teacher, avoided, losses = tiny_model("llama"), tiny_model("gpt2"), list(range(100)), []
    targets = teacher_targets(teacher, EXAMPLES, avoided)
    for (prompt, reply, weight, _), own in zip(EXAMPLES, targets, strict=True):
        logits, taught = (
            m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for m in (model, teacher)
        )
        taught[:, avoided] = -torch.inf
        taught[taught < taught.topk(TARGETS).values[:, -1:]] = -torch.inf
        assert torch.allclose(torch.zeros_like(taught).scatter(1, *own), taught.softmax(1), atol=1e-5)
        losses.append(weight * F.cross_entropy(logits, taught.softmax(1), reduction="sum").item())
    examples = [example._replace(targets=own) for example, own in zip(EXAMPLES, targets, strict=True)]
    expected = sum(losses) / sum(example.weight * len(example.reply) for example in EXAMPLES)
    assert Fitter(model).fit(examples, 1, batch_size=3) == pytest.approx([expected], rel=1e-5)


def test_the_callers_mode_changes_nothing_and_the_model_is_left_as_it_was():
    model, shifts = tiny_model().train(), []
    model.transformer.wpe.requires_grad_(False)
    before = snapshot(model), [weight.requires_grad for weight in model.parameters()]
    for mode in nullcontext(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"):
        with mode:
            fitter = Fitter(model, [1])
            fitter.fit(EXAMPLES, 3, batch_size=2)
            shifts.append(fitter.condition().shift)
        assert (snapshot(model), [weight.requires_grad for weight in model.parameters()]) == before
        assert all(weight.grad is None for weight in model.parameters())
    assert shifts[0].any() and all(np.array_equal(shift, shifts[0]) for shift in shifts)


def test_memory_is_bounded_and_no_graph_is_kept_below_the_first_shift(monkeypatch):
    monkeypatch.setattr(perplexity, "MAX_LOGITS", 5 * 258)
    monkeypatch.setattr(fitting, "MAX_TOKENS", 26)
    model, lower, logits = tiny_model("llama", num_hidden_layers=3).bfloat16(), [], []
    fitter = Fitter(model, [1])
    fitter.fit(EXAMPLES, 1)
    model.model.layers[0].register_forward_hook(lambda module, args, output: lower.append(output))
    model.lm_head.register_forward_hook(lambda module, args, output: logits.append(output))
    fitter.fit(EXAMPLES * 3, 1, batch_size=9)
    assert not any(output.requires_grad for output in lower)
    assert max(output.numel() for output in lower) <= 26 * 32
    assert max(output.numel() for output in logits) <= 5 * 258


class NoDerivative(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.clone())


@pytest.mark.parametrize("spoil", [torch.Tensor.detach, NoDerivative.apply])
@pytest.mark.parametrize("layer", ["model.layers.1.mlp.up_proj", "lm_head"])
def test_a_layer_that_gives_no_gradient_is_refused(layer, spoil):
    model = tiny_model("llama")
    model.get_submodule(layer).register_forward_hook(lambda module, args, z: spoil(z))
    before = snapshot(model)
    with pytest.raises(selfcond.SelfcondError, match="gives no gradients"):
        Fitter(model, [0, 1]).fit(EXAMPLES, 1)
    assert snapshot(model) == before and all(weight.requires_grad for weight in model.parameters())


def test_a_model_made_in_inference_mode_is_refused():
    with torch.inference_mode():
        model = tiny_model()
    with pytest.raises(selfcond.SelfcondError, match="made in inference mode"):
        Fitter(model).fit(EXAMPLES, 1)


@pytest.mark.parametrize(
    ("blocks", "examples", "message"),
    [
        ([2], EXAMPLES, "index is 2"),
        ([], EXAMPLES, "no block"),
        (None, [], "nothing to fit"),
        (None, [Example([1], []), Example([1], [2], 0)], "nothing to fit"),
        (None, [Example([], [2])], "empty prompt"),
        (None, [Example([1], [2], -1)], "weight is -1"),
        (None, [Example([1], [2] * 300)], "301 tokens"),
        (None, [Example([1], [258])], "258"),
    ],
)
def test_bad_input_is_refused(model, blocks, examples, message):
    with pytest.raises(selfcond.SelfcondError, match=message):
        Fitter(model, blocks).fit(examples)
