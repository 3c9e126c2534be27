"""Builds the steering methods from their names, and generates text with the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from selfcond.concepts import Concept
from selfcond.engine.opening import batch_size
from selfcond.errors import check_choice, check_number
from selfcond.experts.finding import find_all_experts
from selfcond.generation.prompts import Prompt, Variables
from selfcond.generation.requests import Completion, RequestBuilder
from selfcond.io.files import cache_folder
from selfcond.io.printing import progress_bar
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.model.memory import enough_memory
from selfcond.sampling import Sampling
from selfcond.study.design import BASELINES, FORCED, Design, check_corpus
from selfcond.study.methods.base import Method, SelfConditioning, cache_argument
from selfcond.study.methods.fudge import Fudge
from selfcond.study.methods.pplm import Pplm
from selfcond.study.methods.training import examples_for, get_predictor, has_keyword


def predictor_cache(keep: bool) -> Path | None:
    return cache_folder() / "predictors" if keep else None


@dataclass(frozen=True)
class Baselines:
    model: torch.nn.Module
    tokenizer: Tokenizer
    corpus: Sequence[str] | None = None  # FUDGE is trained on this in place of the concepts' sentences.
    cache: Path | None = None  # FUDGE's predictors are kept in this folder.
    progress: bool | None = False

    def make(self, name: str, concept: Concept, targets: Sequence[str], rivals: Sequence[str] = ()) -> Method:
        """Build a baseline for a concept. FUDGE also trains on the sentences in `rivals`."""
        check_choice("baseline", name, BASELINES)
        cache_argument(unwrap(self.model))
        if name == "pplm":
            return Pplm(self.model, self.tokenizer, targets)
        corpus = self.corpus
        if corpus is not None:
            check_corpus(corpus, targets)
        elif has_keyword(concept, targets):
            corpus = list(dict.fromkeys([*concept.sentences, *rivals]))
        with enough_memory("FUDGE's training"):
            examples = examples_for(self.tokenizer, concept, targets, corpus)
            return Fudge(self.model, get_predictor(self.model, examples, self.cache, progress=self.progress))

    def generate(
        self,
        method: Method,
        prompts: Sequence[Prompt],
        strength: float,
        max_new_tokens: int = 20,
        sampling: Sampling = Sampling(),
        seed: int = 0,
        *,
        chat: bool = False,
        max_rows: int | None = None,
        variables: Variables | None = None,
    ) -> list[Completion]:
        """Generate as `selfcond.generate` does, so row i is sampled with seed + i."""
        check_number("strength", strength, 0)
        builder, size = RequestBuilder(self.model, self.tokenizer), batch_size(self.model, max_rows)
        requests = builder.requests(prompts, max_new_tokens, None, sampling, seed, chat, variables)
        ordered = sorted(requests, key=lambda request: len(request.prompt))
        with progress_bar("generating", len(requests), "text", self.progress) as bar:
            for batch in (ordered[first : first + size] for first in range(0, len(ordered), size)):
                method.complete(batch, [strength] * len(batch))
                bar.update(len(batch))
        return list(map(builder.completion, requests))


def study_methods(design: Design, baselines: Baselines, **responses: Any) -> dict[str, list[Method]]:
    """Build each of the design's methods for each side. `responses` are options of `find_all_experts`."""
    model, methods = baselines.model, {}
    # The baselines come first, since they may refuse the model.
    for name in (name for name in design.grids if name in BASELINES):
        methods[name] = [
            baselines.make(name, side.concept, side.targets, other.concept.sentences)
            for side, other in (design.sides, design.sides[::-1])
        ]
    if k := design.largest_k:
        concepts = [side.concept for side in design.sides]
        tables = list(find_all_experts(model, baselines.tokenizer, concepts, top=k, **responses))
        for name, positions in FORCED.items():
            methods[name] = [SelfConditioning(model, table, design.value, k, positions) for table in tables]
    return {name: methods[name] for name in design.grids}
