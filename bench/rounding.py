"""How far rounding moves real models' responses in 16 bits, which sets the store's tolerance.

Each sentence is computed by three valid methods: in a padded batch, alone with eager attention, and in
fp32 from the same rounded weights. The first concept sets the tolerance, and the second only checks it.
"""

from itertools import combinations

import numpy as np
import torch

import selfcond
from selfcond.model.anatomy import unwrap
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence, tokenise
from selfcond.store.shard import distance

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"]
CONCEPTS, SENTENCES = ["football", "woman"], 12


def responses(model: torch.nn.Module, groups: list[list[Sentence]]) -> tuple[torch.Tensor, list[int]]:
    """[sentences, units], with each group of sentences computed apart, and the widths of the sites."""
    found = []
    with Recorder(model) as recorder:
        for group in groups:
            rows, parts = zip(*recorder.record(group), strict=True)
            found.append(torch.cat(parts).cpu()[np.concatenate(rows).argsort()])
    return torch.cat(found), [site.width for site in recorder.sites]


texts = [text for name in CONCEPTS for text in selfcond.load_concept(name).positives[:SENTENCES]]
print("model, dtype, largest distance on each concept, least distance between two different sentences")
for name in MODELS:
    for dtype in "bf16", "fp16":
        loaded, tokenizer = selfcond.load_model(name, dtype=dtype)
        model = unwrap(loaded)
        sentences = tokenise(model, tokenizer, texts)
        batched, widths = responses(model, [sentences])
        model.set_attn_implementation("eager")
        alone, _ = responses(model, [[sentence] for sentence in sentences])
        exact, _ = responses(model.float(), [sentences])
        pairs = list(combinations([batched, alone, exact], 2))
        apart = np.array([[distance(a, b, widths) for a, b in zip(*pair, strict=True)] for pair in pairs])
        others = min(distance(a, b, widths) for a, b in zip(batched, batched.roll(1, 0), strict=True))
        largest = apart.max(0).reshape(len(CONCEPTS), -1).max(1)
        print(name, dtype, *(f"{value:.3f}" for value in (*largest, others)), flush=True)
