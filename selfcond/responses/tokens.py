"""Chosen units' outputs at every token, and the pieces of text that they belong to."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from selfcond.errors import SelfcondError
from selfcond.model.anatomy import Tokenizer
from selfcond.model.runner import Runner
from selfcond.model.sites import Site
from selfcond.model.tokens import starts_with_bos, worth_tokenising
from selfcond.responses.sentences import Sentence

Pick = tuple[Sequence[int] | slice, Sequence[int]]  # rows, units


def pick_outputs(runner: Runner, ids: Tensor, picks: Mapping[Site, Pick], lean: bool) -> dict[Site, Tensor]:
    """Each site's `output[rows, :, units]` in fp32, for ids [rows, length]. The pass ends at the last one."""
    picked = {}

    def keep(site: Site, output: Tensor) -> bool:
        rows, units = picks[site]
        picked[site] = output.reshape(*ids.shape, -1)[rows, :, units].to(runner.device).float()
        return len(picked) == len(picks)

    runner.watch(ids, picks, keep, lean)
    if missed := [site.name for site in picks if site not in picked]:
        raise SelfcondError(f"site {missed[0]} does not run on every input; leave it out")
    return picked


def spell_tokens(
    tokenizer: Tokenizer, text: str, sentence: Sentence, values: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The text in pieces, a token each, with the peak of each one's values [its own tokens, ...].

    Tokens that share a character share a piece.
    """
    if not tokenizer.is_fast:  # it gives no offsets
        return [str(tokenizer.decode([i])) for i in sentence.ids[sentence.start :].tolist()], values
    start = worth_tokenising(tokenizer, text, len(sentence.ids))
    adds = not starts_with_bos(tokenizer, text)
    encoded = tokenizer(start, add_special_tokens=adds, return_offsets_mapping=True, verbose=False)
    offsets = encoded["offset_mapping"]
    pieces: list[str] = []
    firsts: list[int] = []
    done = 0
    for token, (_, end) in enumerate(offsets[sentence.start : len(sentence.ids)]):
        if not pieces or end > done:
            pieces.append(text[done:end])
            firsts.append(token)
            done = end
    return pieces, np.maximum.reduceat(values, firsts)
