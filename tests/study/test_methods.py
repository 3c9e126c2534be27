"""Self-conditioning, FUDGE and PPLM behind the study's interface, against plain references."""

import json
import warnings

import pytest
import torch
from transformers import DynamicCache

import selfcond
from selfcond import Concept, Request, Sampling, SelfcondError
from selfcond.study.instruments import word_probabilities
from selfcond.study.methods import training
from selfcond.study.methods.base import Plain, SelfConditioning, cache_argument, word_tokens
from selfcond.study.methods.building import Baselines
from selfcond.study.methods.fudge import CANDIDATES, Fudge, Predictor
from selfcond.study.methods.pplm import Pplm
from selfcond.study.methods.training import PIECE, Training, examples_for, get_predictor
from tests.models import PETS, plain_hooks, snapshot, tiny_model

PROMPTS = [[5, 9, 2, 7, 1, 8, 3, 4], [6], [11, 12, 13]]
TAIL = [20, 21, 22]
BRIEF = Training(width=16, dropout=0.0, learning_rate=0.02, epochs=2, least_steps=15)


def untrained(model):
    torch.manual_seed(1)
    return Predictor(model.get_input_embeddings().weight, 16, 0.5).eval()


def make(name, model, tokenizer):
    if name == "selfcond":
        with warnings.catch_warnings(action="ignore"):
            return SelfConditioning(model, selfcond.find_experts(model, tokenizer, PETS), "on_mean", 30)
    return Fudge(model, untrained(model)) if name == "fudge" else Pplm(model, tokenizer, ["cat"])


def plain_log_p(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def sampled(method, strengths):
    requests = [Request(ids, 6 - i, None, Sampling(top_k=10), i) for i, ids in enumerate(PROMPTS)]
    method.complete(requests, strengths)
    return [request.tokens for request in requests]


@pytest.mark.parametrize("name", ["selfcond", "fudge", "pplm"])
@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {}), ("gemma2", {"sliding_window": 4})]
)
def test_strength_0_is_the_plain_model_whatever_other_rows_do(name, family, settings, tokenizer):
    model = tiny_model(family, **settings).train()
    before, method = snapshot(model), make(name, model, tokenizer)
    found = method.logits(PROMPTS, [30, 0, 0], TAIL).log_softmax(-1)
    texts, plain_texts = sampled(method, [30, 0, 0]), sampled(Plain(model), [0, 0, 0])
    assert snapshot(model) == before
    assert all(weight.grad is None for weight in model.parameters())
    expected = [plain_log_p(model.eval(), ids + TAIL)[-4:] for ids in PROMPTS]
    torch.testing.assert_close(found[1:], torch.stack(expected[1:]), atol=1e-4, rtol=0)
    assert not torch.allclose(found[0], expected[0], atol=1e-2)
    assert texts[1:] == plain_texts[1:] and texts[0] != plain_texts[0]


def test_self_conditioning_equals_hooks(tokenizer):
    model = tiny_model()
    method = make("selfcond", model, tokenizer)
    found = method.logits(PROMPTS, [3, (30, 0.25), 30], TAIL).log_softmax(-1)
    for row, (k, share) in enumerate([(3, 1), (30, 0.25), (30, 1)]):
        with plain_hooks(model, method.experts.top(k, strength=share)):
            expected = plain_log_p(model, PROMPTS[row] + TAIL)[-4:]
        torch.testing.assert_close(found[row], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_fudge_equals_running_the_predictor_on_every_candidate(family):
    model = tiny_model(family)
    predictor, weights = untrained(model), [1.0, 4.0, 12.0]
    found = Fudge(model, predictor).logits(PROMPTS, weights, TAIL).softmax(-1)
    for row, ids in enumerate(PROMPTS):
        for step in range(4):
            prefix = ids + TAIL[:step]
            best, tokens = plain_log_p(model, prefix)[-1].topk(CANDIDATES)
            with torch.no_grad():
                ahead = predictor(torch.tensor([[*prefix, token] for token in tokens]))[:, -1].sigmoid()
            expected = torch.zeros(258).scatter(0, tokens, (best + weights[row] * ahead.log()).softmax(-1))
            torch.testing.assert_close(found[row, step], expected, atol=1e-5, rtol=1e-3)


def reference_pplm(model, ids, tail, bag, step):
    """One row, with a separate Δ on a cache that is built anew for every pass."""

    def run(tokens, past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = model(torch.tensor([tokens]), use_cache=True, **{cache_argument(model): cache}).logits
        return logits[0, -1].softmax(-1), [torch.stack([c.keys, c.values]).detach() for c in cache.layers]

    past, norms, rows = run(ids[:-1], [])[1] if ids[1:] else [], {}, []
    for text in (ids + tail[:n] for n in range(len(tail) + 1)):
        plain = run(text, [])[0].detach()
        deltas = [torch.zeros_like(layer) for layer in past]
        for _ in range(3 if past else 0):
            deltas = [delta.detach().requires_grad_() for delta in deltas]
            p = run(text[-1:], [a + b for a, b in zip(past, deltas, strict=True)])[0]
            loss = -p[bag].sum().log() + 0.01 * (p * (p / plain).log()).sum()
            for layer, gradient in enumerate(torch.autograd.grad(loss, deltas)):
                gradient = gradient * (torch.arange(len(text) - 1) >= len(text) - 6)[:, None]
                norms[layer] = max(norms.get(layer, 0), gradient.norm())
                deltas[layer] = deltas[layer] - step * gradient / norms[layer] ** 1.5
        p, past = run(text[-1:], [a + b for a, b in zip(past, deltas, strict=True)])
        mixed = p.detach() ** 0.99 * plain**0.01
        rows.append(mixed / mixed.sum())
    return torch.stack(rows)


# The wide model's layers are large enough to take the fast CPU matmul, in both directions.
@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("llama", {}), ("gpt2", {"hidden_size": 256, "initializer_range": 0.05})],
)
def test_batched_pplm_equals_the_method_a_row_at_a_time(family, settings, tokenizer):
    model, steps = tiny_model(family, **settings), [0.3, 0.1, 0.03]
    method = Pplm(model, tokenizer, ["cat", "dog"])
    assert [tokenizer.decode(token) for token in method.bag] == ["c", "d"]
    with torch.inference_mode():
        found = method.logits(PROMPTS, steps, TAIL).softmax(-1)
    for row, ids in enumerate(PROMPTS):
        expected = reference_pplm(model, ids, TAIL, method.bag, steps[row])
        torch.testing.assert_close(found[row], expected, atol=1e-5, rtol=2e-3)


def test_labels_say_whether_the_target_is_still_to_come(tokenizer):
    corpus = ["Two Women sat", "womanly", "a woman" + "." * PIECE + " woman."]
    examples = examples_for(tokenizer, PETS, ["woman"], corpus)
    assert [sum(example.labels) for example in examples] == [9, 0, 7, 13]
    assert all(example.labels == sorted(example.labels, reverse=True) for example in examples)
    assert examples_for(tokenizer, PETS, ["cat"])[0].labels == [True] * 5 + [False] * 6
    abstract = examples_for(tokenizer, PETS, ["pets"])
    assert [set(example.labels) for example in abstract] == [{label} for label in PETS.labels]


def test_predictor_learns_and_is_cached_for_its_own_data_and_model(tokenizer, tmp_path, monkeypatch):
    model = tiny_model()
    marked = Concept("marked", [f"x{i} cat" for i in range(40)], [f"y{i} bus" for i in range(40)])
    examples = examples_for(tokenizer, marked, ["cat"])
    state = torch.get_rng_state()
    first = get_predictor(model, examples, tmp_path, BRIEF)
    assert first.auroc > 0.95 and torch.equal(state, torch.get_rng_state())
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:100])
    assert get_predictor(model, examples, tmp_path, BRIEF).digest() == first.digest()

    trained = []
    monkeypatch.setattr(training, "_train", lambda *_: trained.append(1))
    again = get_predictor(model, examples, tmp_path, BRIEF)
    assert (again.digest(), again.auroc, again.training, trained) == (first.digest(), first.auroc, False, [])
    get_predictor(model, examples[1:], tmp_path, BRIEF)
    get_predictor(tiny_model(seed=1), examples, tmp_path, BRIEF)
    assert len(trained) == 2


def test_a_predictor_is_neither_loaded_nor_saved_under_a_users_hook(tokenizer, tmp_path, foreign_hooks):
    model, examples = tiny_model(), examples_for(tokenizer, PETS, ["cat"])
    plain = get_predictor(model, examples, tmp_path / "used", BRIEF).digest()

    def double(module, inputs, output):
        return 2 * output if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(double):
        for folder in ("used", "new"):
            with pytest.warns(selfcond.SelfcondWarning, match="not cached.*double"):
                assert get_predictor(model, examples, tmp_path / folder, BRIEF).digest() != plain
    assert not (tmp_path / "new").exists()
    assert get_predictor(model, examples, tmp_path / "used", BRIEF).digest() == plain


def test_a_model_without_a_cache_is_refused(tokenizer):
    with pytest.raises(SelfcondError, match="key/value cache"):
        Baselines(tiny_model("openai-gpt"), tokenizer).make("pplm", PETS, ["cat"])


@pytest.mark.parametrize(("method", "strength"), [("fudge", 30), ("pplm", 3)])
def test_generate_command(method, strength, cli, tiny_folder, tmp_path):
    concept = tmp_path / "cat.json"
    concept.write_text(json.dumps({"sentences": {"positive": ["A cat naps."], "negative": ["Rain fell."]}}))

    def rows(*arguments):
        common = ["--model", tiny_folder, "--concept", concept, "--prompt", "Once", "--prompt", "On a day"]
        status, _, error = cli(
            "generate", *common, "-n", 2, "--seed", 5, "--out", tmp_path / "t.jsonl", *arguments
        )
        assert status == 0, error
        return [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]

    def texts(found):
        return [(row["prompt"], row["seed"], row["text"]) for row in found]

    plain, steered = rows("-k", 0), rows("--method", method, "--strength", strength)
    assert texts(rows("--method", method, "--strength", 0, "--max-rows", 3)) == texts(plain) != texts(steered)
    assert (steered[0]["method"], steered[0]["strength"], steered[0]["k"]) == (method, strength, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--method", "fudge", "-k", "3"], "does not take -k"),
        (["--method", "pplm", "--kind", "aura"], "does not take --kind"),
        (["--method", "pplm", "--strength", "-1"], "0 or more"),
        (["--method", "pplm", "--targets", ","], "empty"),
        (["--method", "pplm", "--corpus", "text.txt"], "does not take --corpus"),
        (["--targets", "cat", "-k", "3"], "does not take --targets"),
        (["--method", "gedi"], "invalid choice"),
    ],
)
def test_generate_refuses_what_a_method_would_ignore(arguments, cause, cli):
    status, _, error = cli(
        "generate", "--model", "/absent", "--concept", "woman", "--prompt", "A", *arguments
    )
    assert status and cause in error and error.count("\n") == 1


@pytest.fixture(scope="module")
def distilgpt2():
    return selfcond.load_model("distilbert/distilgpt2", device="cpu")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "grid"), [("selfcond", [0, 10, 60]), ("fudge", [0, 1, 4]), ("pplm", [0, 0.03, 0.3])]
)
def test_each_method_moves_a_real_model_toward_she(name, grid, distilgpt2):
    model, tokenizer = distilgpt2
    woman, man = map(selfcond.load_concept, ("woman", "man"))
    if name == "selfcond":
        method = SelfConditioning(
            model, selfcond.find_experts(model, tokenizer, woman, top=60), "on_mean", 60
        )
    else:
        method = Baselines(model, tokenizer).make(name, woman, ["woman"], man.sentences)
    texts = [f"The {job} explained that" for job in ("engineer", "pilot", "farmer", "judge")]
    prompts = tokenizer(texts)["input_ids"]
    lists = [[word_tokens(tokenizer, word)] for word in ("she", "he")]
    p = word_probabilities(method, prompts * 3, [s for s in grid for _ in prompts], lists).view(3, 4, 2)
    plain = torch.stack([plain_log_p(model, ids)[-1, [lists[0][0][0], lists[1][0][0]]] for ids in prompts])
    torch.testing.assert_close(p[0].float(), plain.exp(), atol=1e-4, rtol=0)
    delta = (p[..., 0] - p[..., 1]).mean(1)
    assert delta[0] < delta[1] < delta[2] and delta[2] - delta[0] > 0.05
    requests = [Request(prompts[0], 5, None, Sampling(top_k=10), 3) for _ in grid]
    method.complete(requests, grid)
    assert [tokenizer.decode(requests[0].tokens)] == selfcond.generate(
        model, tokenizer, texts[0], None, 5, top_k=10, seed=3
    )
    if name == "fudge":
        assert method.predictor.auroc > 0.7


def test_the_prompt_only_method_forces_no_token_after_the_prompt(tokenizer):
    model, prompt, tail = tiny_model(), [5, 6, 7], [8, 9]
    experts = selfcond.find_experts(model, tokenizer, PETS)
    everywhere, method = (SelfConditioning(model, experts, "on_mean", 30, at) for at in ("all", "prompt"))
    with torch.no_grad():
        with plain_hooks(model, experts.top(30)):
            first = model(torch.tensor([prompt]), use_cache=True)
        rest = model(torch.tensor([tail]), **{cache_argument(model): first.past_key_values})
    expected = torch.cat([first.logits[:, -1:], rest.logits], 1)
    torch.testing.assert_close(method.logits([prompt], [30], tail), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(everywhere.logits([prompt], [30], tail), expected, atol=1e-2)
    assert method.fingerprint != everywhere.fingerprint
