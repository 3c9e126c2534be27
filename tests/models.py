"""Tiny random models and a byte-level tokenizer, which need no download, and plain references."""

from contextlib import ExitStack, contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import selfcond

FAMILIES = ["gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "phi", "phi3"]
BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PETS = selfcond.Concept(
    "pets",
    ["A cat naps.", "My cat purrs all day.", " The cat ate.", "Two cats play outside", "cat", "Is it a cat?"],
    ["Rain fell.", "The bus is late again.", " We ate.", "Prices rose in May", "sun", "Is it on?", "Oh no."],
)


def tiny_model(family="gpt2", seed=0, **settings):
    sizes = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 256, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    if family not in ("gpt2", "openai-gpt", "bloom"):
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    # Larger weights than usual make the text depend on its context.
    config = AutoConfig.for_model(family, **(sizes | {"initializer_range": 0.2} | settings))
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def tiny_tokenizer(template="$A"):
    """A token for each byte. `template` adds special tokens, as in "<s> $A </s>"."""
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary | {"<s>": BOS, "</s>": EOS}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(template, None, [("<s>", BOS), ("</s>", EOS)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **specials)


@contextmanager
def plain_hooks(model, condition, first_position=0, stop=None):
    """The condition by ordinary forward hooks. `first_position` and `stop` are for calls without a cache."""

    def hook(units, scale, shift):
        def force(module, args, output):
            output = output.clone()
            z = output[..., first_position:stop, units].float()
            forced = torch.where(scale == 0, shift, z * scale + shift)
            output[..., first_position:stop, units] = forced.to(output.dtype)
            return output

        return force

    with ExitStack() as stack:
        for layer, *entries in condition.by_site() if condition else ():
            units, scale, shift = (torch.tensor(values, device=model.device) for values in entries)
            stack.enter_context(model.get_submodule(layer).register_forward_hook(hook(units, scale, shift)))
        yield


def snapshot(model):
    """Everything about a model that a patch or hook could leave changed."""
    modules = {
        name: (type(m), m.training, sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
        for name, m in model.named_modules()
    }
    weights = {name: tensor.double().sum().item() for name, tensor in model.state_dict().items()}
    return modules, weights, model.config.to_dict(), model.config._attn_implementation


def plain_responses(model, tokenizer, texts, layers, pool="max"):
    """[sentences, units] by ordinary hooks, one sentence at a time, over its own tokens."""
    reduce = {"max": lambda z: z.amax(0), "mean": lambda z: z.float().mean(0), "last": lambda z: z[-1]}[pool]
    rows, outputs = [], {}
    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            keep = lambda module, args, output, layer=layer: outputs.__setitem__(layer, output.clone())  # noqa: E731
            stack.enter_context(model.get_submodule(layer).register_forward_hook(keep))
        for text in texts:
            encoded = tokenizer(text, return_special_tokens_mask=True, return_tensors="pt").to(model.device)
            model(encoded["input_ids"])
            own = encoded["special_tokens_mask"][0] == 0
            rows.append(torch.cat([reduce(outputs[layer].reshape(len(own), -1)[own]) for layer in layers]))
    return torch.stack(rows).cpu()


def plain_greedy(model, prompt, count, condition=None, first_position=0, stop=None):
    """Greedy token ids under plain hooks, with no cache and no batch."""
    ids = list(prompt)
    with plain_hooks(model, condition, first_position, stop), torch.no_grad():
        for _ in range(count):
            logits = model(torch.tensor([ids], device=model.device), use_cache=False).logits
            ids.append(int(logits[0, -1].argmax()))
    return ids[len(prompt) :]
