"""The rules that few generation configs hold. They run a row at a time, in transformers' own code."""

import warnings
from typing import Any

import torch
import transformers as tf

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.request import Request

# These change the text of `model.generate`, and selfcond has nothing like them. Each has its value for "off".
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


def warn_of_unsupported(config: Any) -> None:
    if names := [name for name, off in UNSUPPORTED.items() if getattr(config, name, None) not in (None, off)]:
        warnings.warn(
            f"the model's generation config sets {', '.join(names)}, which selfcond does not apply, so the "
            "text can differ from that of model.generate; for such settings, call model.generate inside "
            "selfcond.conditioned",
            SelfcondWarning,
            stacklevel=2,
        )


def rare_rules(config: Any, request: Request, device: torch.device | str) -> tf.LogitsProcessorList:
    """In transformers' order. The sampler has `repetition_penalty` and `suppress_tokens` itself."""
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
