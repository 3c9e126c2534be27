"""Samples each request's next token from the logits, and scores its prompt when it asks for `echo`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers as tf
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from selfcond.conditions.condition import Condition
from selfcond.engine.request import Request, log_softmax, pick_logprobs
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.model.anatomy import embedding_weight
from selfcond_kernels.sampling import sample

# These settings change the text of `model.generate`, but selfcond lacks them. Each maps to its "off" value.
UNSUPPORTED = {
    "num_beams": 1,
    "constraints": None,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
SCORED_ROWS = 256  # the rows of logits that are held in fp32 at one time

Amounts = tuple[np.ndarray, np.ndarray]  # int64 token ids, and an fp32 amount for each of them


class Sampler:
    """Applies the rules in a checkpoint's generation config, then each request's own settings."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config = getattr(model, "generation_config", None) or GenerationConfig()
        _warn_of_unsupported(self._config)
        self._penalty = self._config.repetition_penalty or 1.0
        known = range(len(embedding_weight(model)))
        self._suppressed = torch.tensor([t for t in self._config.suppress_tokens or () if t in known]).long()
        self._has_processors = bool(_logits_processors(self._config, Request([0], 1, stop_tokens=[0]), "cpu"))
        self._processors: WeakKeyDictionary[Request, LogitsProcessorList] = WeakKeyDictionary()
        self._in_prompt: WeakKeyDictionary[Request, np.ndarray] = WeakKeyDictionary()
        self._biases: WeakKeyDictionary[Request, Amounts] = WeakKeyDictionary()

    def sample(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """Sample int64 tokens [rows] from logits [rows, vocabulary], which may be changed in place.

        A row whose logits are not finite gets -1. A request that keeps log-probabilities gets that of its
        token in `sampled_logprob`, where `Request.accept` finds it.
        """
        logits = (logits.float() if logits.dtype == torch.float64 else logits).contiguous()
        if not (rows := [row for row, request in enumerate(requests) if request.sampling.keeps_logprobs]):
            return self._sample(logits, requests)
        where, asking = _to_device([np.array(rows)], logits), [requests[row] for row in rows]
        logprobs = log_softmax(logits[where])  # before the penalties change the logits
        tokens = self._sample(logits, requests)
        found = pick_logprobs(logprobs, tokens[where], [request.sampling.top_logprobs for request in asking])
        for request, logprob in zip(asking, found, strict=True):
            request.sampled_logprob = logprob
        return tokens

    def _sample(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        if self._has_processors:
            logits = self._apply_processors(logits.float(), requests)
        samplings = [request.sampling for request in requests]
        # Each of these touches only some tokens' logits, and only in the rows that ask for it.
        if biases := {row: self._bias(requests[row]) for row, s in enumerate(samplings) if s.logit_bias}:
            logits = _change(logits, biases, torch.add)
        if repeats := {row: found for row, r in enumerate(requests) if (found := self._repeats(r))}:
            logits = _change(logits, repeats, lambda old, by: torch.where(old < 0, old * by, old / by))
        counted = [row for row, s in enumerate(samplings) if s.presence_penalty or s.frequency_penalty]
        if penalties := {row: _penalties(requests[row]) for row in counted if requests[row].tokens}:
            logits = _change(logits, penalties, torch.sub)
        if len(self._suppressed):
            self._suppressed = self._suppressed.to(logits.device, non_blocking=True)
            logits.index_fill_(1, self._suppressed, -torch.inf)
        # The settings form one block of 4-byte words, so that they go to the device in one copy. A seed takes
        # two words.
        words = np.empty((7, len(requests)), np.int32)
        words[:2].reshape(-1).view(np.int64)[:] = [request.seed for request in requests]
        words[2:4].T[:] = [(r.sampling.top_k, len(r.tokens)) for r in requests]
        words[4:].view(np.float32).T[:] = [(s.temperature, s.top_p, s.min_p) for s in samplings]
        settings = torch.from_numpy(words).to(logits.device, non_blocking=True)
        seeds, (top_k, steps) = settings[:2].view(-1).view(torch.int64), settings[2:4]
        temperature, top_p, min_p = settings[4:].view(torch.float32)
        return sample(logits, temperature, top_k, top_p, seeds, steps, min_p=min_p)

    def _bias(self, request: Request) -> Amounts:
        if request not in self._biases:
            bias = request.sampling.logit_bias or {}
            self._biases[request] = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        return self._biases[request]

    def _repeats(self, request: Request) -> Amounts | None:
        if (penalty := request.sampling.repetition_penalty or self._penalty) == 1:
            return None
        if request not in self._in_prompt:
            self._in_prompt[request] = np.unique(request.prompt)
        seen = np.append(self._in_prompt[request], np.array(request.tokens, np.int64))
        return seen, np.full(len(seen), penalty, np.float32)

    def _apply_processors(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        rows = []
        for request, row in zip(requests, logits.split(1), strict=True):
            if request not in self._processors:
                self._processors[request] = _logits_processors(self._config, request, logits.device)
            ids = torch.tensor([[*request.prompt, *request.tokens]], device=logits.device)
            rows.append(self._processors[request](ids, row))  # type: ignore[arg-type]
        return torch.cat(rows)


def _warn_of_unsupported(config: Any) -> None:
    if names := [name for name, off in UNSUPPORTED.items() if getattr(config, name, None) not in (None, off)]:
        warnings.warn(
            f"the model's generation config sets {', '.join(names)}, which selfcond does not apply, so the "
            "text can differ from that of model.generate; for such settings, call model.generate inside "
            "selfcond.conditioned",
            SelfcondWarning,
            stacklevel=2,
        )


def _logits_processors(config: Any, request: Request, device: torch.device | str) -> tf.LogitsProcessorList:
    """Return transformers' logits processors for a generation config, in transformers' order.

    `repetition_penalty` and `suppress_tokens` are left out, because the sampler applies them itself.
    """
    prompt, length = torch.tensor([list(request.prompt)], device=device), len(request.prompt)
    ends = torch.tensor(sorted(request.stop_tokens), device=device) if request.stop_tokens else None
    forces_first = length == 1 and config.forced_bos_token_id is not None
    rules: list[tuple[str, Any, tuple[Any, ...]]] = [  # the setting, its class, and further arguments
        ("sequence_bias", tf.SequenceBiasLogitsProcessor, ()),
        ("encoder_repetition_penalty", tf.EncoderRepetitionPenaltyLogitsProcessor, (prompt,)),
        ("no_repeat_ngram_size", tf.NoRepeatNGramLogitsProcessor, ()),
        ("encoder_no_repeat_ngram_size", tf.EncoderNoRepeatNGramLogitsProcessor, (prompt,)),
        ("bad_words_ids", tf.NoBadWordsLogitsProcessor, (ends,)),
        ("min_length", tf.MinLengthLogitsProcessor, (ends, device)),
        ("forced_bos_token_id", tf.ForcedBOSTokenLogitsProcessor, ()),
        ("forced_eos_token_id", _forced_end, (length + request.max_new_tokens, device)),
        ("remove_invalid_values", lambda _: tf.InfNanRemoveLogitsProcessor(), ()),
        ("exponential_decay_length_penalty", tf.ExponentialDecayLengthPenalty, (ends, length)),
        ("begin_suppress_tokens", tf.SuppressTokensAtBeginLogitsProcessor, (length + forces_first, device)),
    ]
    settings = {name: getattr(config, name, None) for name, _, _ in rules}
    if config.min_new_tokens is not None:
        settings["min_length"] = config.min_new_tokens and length + config.min_new_tokens
    if ends is None:
        settings["min_length"] = settings["exponential_decay_length_penalty"] = None
    if settings["encoder_repetition_penalty"] == 1:
        settings["encoder_repetition_penalty"] = None
    made = tf.LogitsProcessorList()
    for name, kind, more in rules:
        if (value := settings[name]) or (value == 0 and name.endswith("token_id")):
            try:
                made.append(kind(value, *more))
            except (ValueError, TypeError) as error:
                raise SelfcondError(f"the model's generation config has a bad {name}: {error}") from error
    return made


def _forced_end(token: Any, length: int, device: Any) -> tf.LogitsProcessor:
    return tf.ForcedEOSTokenLogitsProcessor(length, token, device)


def _penalties(request: Request) -> Amounts:
    tokens, counts = np.unique(request.tokens, return_counts=True)
    amounts = request.sampling.presence_penalty + request.sampling.frequency_penalty * counts
    return tokens, amounts.astype(np.float32)


def _change(logits: Tensor, by_row: dict[int, Amounts], how: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return fp32 logits in which `how` has combined the logits of the given tokens with their amounts."""
    width = logits.shape[1]  # A few models read tokens that they cannot write.
    where = _to_device([row * width + tokens[tokens < width] for row, (tokens, _) in by_row.items()], logits)
    amounts = _to_device([amounts[tokens < width] for tokens, amounts in by_row.values()], logits)
    logits = logits.float()
    logits.view(-1)[where] = how(logits.view(-1)[where], amounts)
    return logits


def _to_device(parts: list[np.ndarray], beside: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate(parts)).to(beside.device, non_blocking=True)


def check_echo(request: Request) -> None:
    if request.sampling.echo and request.condition:
        check_scorable(request.condition, request.chat)


def check_scorable(condition: Condition, chat: bool) -> None:
    """Refuse to score a text under a condition whose positions depend on where the prompt ends.

    A text that is scored with `echo` is all prompt. A `reply` condition would force none of it, and a limited
    one all of it, so the numbers would not be those of the model as it generates.
    """
    parts = condition.parts or [condition]
    if any(len(part) and part.forced(3, chat) != part.forced(4, chat) for part in parts):
        raise SelfcondError(
            "echo cannot score a text under a condition that forces only the reply, the prompt or some "
            'tokens, because nothing says where the reply starts; give the condition positions="all" and no '
            "forced_tokens, or call selfcond.perplexities with first_scored"
        )


def unscored(request: Request, read: int) -> range:
    """Return the prompt positions, among the first `read`, whose logits are still needed for `echo`."""
    end = min(read, len(request.prompt) - 1) if request.sampling.echo else 0
    return range(len(request.prompt_logprobs), end)


def score_prompt(request: Request, logits: Tensor) -> None:
    """Add to the prompt's log-probabilities, from logits [positions, vocabulary] at its next positions."""
    for part in logits.split(SCORED_ROWS) if len(logits) else ():
        first = len(request.prompt_logprobs) + 1
        # A few models read tokens that they cannot write.
        ids = np.array(request.prompt[first : first + len(part)], np.int64)
        tokens = torch.from_numpy(ids.clip(max=part.shape[1] - 1)).to(part.device, non_blocking=True)
        found = pick_logprobs(log_softmax(part), tokens, [request.sampling.top_logprobs] * len(part))
        request.prompt_logprobs += [
            own if own.token == token else own._replace(token=token, logprob=-np.inf)
            for own, token in zip(found, ids.tolist(), strict=True)
        ]
