"""References by ordinary hooks, one row at a time and with no cache."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F


@contextmanager
def hooked(model, layers, change):
    """Give `change(layer, z)` each layer's units [tokens, width]; it returns what replaces them."""

    def changed(layer, z):
        return change(layer, z.reshape(-1, z.shape[-1]).clone()).view_as(z)

    def on_output(layer, module, args, output):
        return (
            (changed(layer, output[0]), *output[1:]) if isinstance(output, tuple) else changed(layer, output)
        )

    def route(layer, forward, *args, **kwargs):
        linear = F.linear
        with mock.patch.object(F, "linear", lambda *operands: changed(layer, linear(*operands))):
            return forward(*args, **kwargs)

    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            module = model.get_submodule(layer)
            if layer.endswith((".gate", ".router")):
                stack.enter_context(
                    mock.patch.object(module, "forward", partial(route, layer, module.forward))
                )
            else:
                stack.enter_context(module.register_forward_hook(partial(on_output, layer)))
        yield


def responses(model, texts, layers):
    """layer -> [texts, width], the maximum over each text's tokens."""
    seen = {layer: [] for layer in layers}

    def keep(layer, z):
        seen[layer].append(z.amax(0))
        return z

    with hooked(model, layers, keep):
        for ids in texts:
            model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return {layer: torch.stack(rows).cpu() for layer, rows in seen.items()}


def logits(model, ids, condition=None, first=0):
    """[tokens, vocabulary], with the condition forced from position `first` on."""
    entries = {layer: rest for layer, *rest in (condition.by_site() if condition else ())}

    def force(layer, z):
        units, scale, shift = (torch.tensor(values, device=z.device) for values in entries[layer])
        z[first:, units] = z[first:, units] * scale + shift
        return z

    with hooked(model, entries, force):
        return model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0]
