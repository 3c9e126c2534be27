"""Writing a model folder or a control vector that computes what the conditioned model does."""

import copy
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from selfcond.catalog.control_vectors import ResidualStream
from selfcond.conditions.condition import Condition
from selfcond.conditions.conditioned import conditioned
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.export.biases import loadable_shapes
from selfcond.export.folder import check_folder
from selfcond.export.folding import Folding, check_everywhere
from selfcond.export.multimodal import copy_processor, multimodal_source, whole_model
from selfcond.generation.samples import Sample, generate_samples
from selfcond.io.files import atomic_write
from selfcond.io.gguf_files import CONTROL_VECTOR, write_control_vector
from selfcond.model.anatomy import Tokenizer, embedding_weight, input_device
from selfcond.model.patching import Gate, claim_of, claimed, patch
from selfcond.model.sites import find_sites
from selfcond.model.tokens import can_chat
from selfcond.sampling import Sampling
from selfcond.steering.evaluation_set import MESSAGES

# Before a chat model is exported, it answers these messages with and without the condition.
PROMPTS = MESSAGES[:12]
REPLY_TOKENS = 24
SAMPLING = Sampling(temperature=0.7, top_k=10)
LOOPING = 0.4  # A reply with more repetition than this counts as broken.
MAX_EXTRA_BROKEN = 1  # The condition may break this many more replies than the plain model does.
PROBE_TOKENS = 8
# How far rounding may move the logits, in relative norm, for each number of bytes per weight.
TOLERANCE = {2: 0.1, 4: 2e-3, 8: 2e-3}


def export_model(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    condition: Condition,
    folder: str | os.PathLike[str],
    *,
    plain_completion: bool = False,
) -> None:
    """Write the model, in its present dtype, with `condition` folded in. The model itself ends unchanged.

    The config's bias flags are turned on where the condition needs them. A 16-bit export keeps the changed
    biases in fp32, but weights that the condition scales are rounded to 16 bits.

    Args:
        model: An unquantised causal language model.
        tokenizer: Its tokenizer, which is written too.
        condition: A condition that applies at every position.
        folder: A new or empty folder.
        plain_completion: Accept a condition that breaks a chat model's replies.

    Example:
        selfcond.export_model(model, tokenizer, experts.top(30), "gpt2-football")
    """
    folder = Path(folder).expanduser()
    folding = Folding(model, condition)
    model = folding.model
    check_folder(folder, sum(weight.nbytes for weight in model.parameters()))
    name, source = str(model.name_or_path), multimodal_source(model)
    if can_chat(tokenizer) and not plain_completion:
        _check_chat(model, tokenizer, condition)
    with conditioned(model, condition):
        hooked = _probe(model)
    with claimed(model, "export"), ExitStack() as undo:
        Gate(undo, model, find_sites(model).trunks, "export")
        biases = folding.apply(undo)
        _check_logits(model, _probe(model), hooked)
        _check_loadable(model, biases)
        model, biases = whole_model(model, biases, source)
        with atomic_write(folder) as partial:
            try:
                _save_model(model, biases, partial)
            except SafetensorError as error:
                raise SelfcondError(
                    f"cannot write {folder}: {error}; fix that, or choose another folder"
                ) from error
            _save_tokenizer(tokenizer, partial)
            if source and model.config.get_text_config() is not model.config:
                copy_processor(name, source, partial)


export = export_model  # `selfcond.export` is this package, so the flat name is the longer one.


def export_control_vector(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    condition: Condition,
    path: str | os.PathLike[str],
    *,
    plain_completion: bool = False,
) -> None:
    """Write a condition as a control vector, for llama.cpp's `--control-vector`.

    Args:
        model: The causal language model that the condition is for.
        tokenizer: Its tokenizer.
        condition: Shifts at the last sites of blocks other than the first, which apply at every position.
        path: A .gguf file. It may replace only a control vector that selfcond wrote.
        plain_completion: Accept a condition that breaks a chat model's replies.

    Example:
        selfcond.export_control_vector(model, tokenizer, contrast.shift(6, 2.0), "football.gguf")
    """
    path = CONTROL_VECTOR.check(path)
    check_everywhere(condition, is_vector=True)
    vector = ResidualStream(model).to_vector(condition)
    if can_chat(tokenizer) and not plain_completion:
        _check_chat(model, tokenizer, condition)
    write_control_vector(path, vector)


def _check_chat(model: torch.nn.Module, tokenizer: Tokenizer, condition: Condition) -> None:
    """Refuse a condition that breaks the model's chat replies when it is forced at every position."""
    if not len(condition):
        return
    plain, forced = generate_samples(
        model,
        tokenizer,
        [None, condition.with_positions("all")],
        PROMPTS,
        chat=True,
        max_new_tokens=REPLY_TOKENS,
        sampling=SAMPLING,
    )
    if _broken(forced) > _broken(plain) + MAX_EXTRA_BROKEN:
        raise SelfcondError(
            f"an export forces the chat template's tokens too, and that breaks chat: {_broken(forced)} of "
            f"{len(forced)} trial replies were empty or looped, against {_broken(plain)} from the plain "
            "model; lower k or the strength, or pass --plain-completion (plain_completion=True) if the "
            "export is not for chat"
        )


def _broken(replies: list[Sample]) -> int:
    return sum(reply.is_empty or reply.repetition > LOOPING for reply in replies)


def _probe(model: PreTrainedModel) -> Tensor:
    ids = torch.arange(1, PROBE_TOKENS + 1, device=input_device(model)) * 37 % len(embedding_weight(model))
    with Runner(model, "export", inside=claim_of(model), fast_linears=False) as runner:
        return runner.logits(ids[None]).float()


def _check_logits(model: PreTrainedModel, folded: Tensor, hooked: Tensor) -> None:
    if not hooked.isfinite().all():
        raise SelfcondError(
            "the conditioned model's logits are not finite; lower k or the strength, or use bf16 or fp32"
        )
    if not (folded - hooked).norm() <= TOLERANCE[model.dtype.itemsize] * hooked.norm():
        raise SelfcondError(
            f"folding gives {type(model).__name__} different logits from forcing, so a site does more than "
            "apply its weight and bias; remove any hooks, or find the experts at other sites"
        )


def _check_loadable(model: PreTrainedModel, biases: dict[str, Tensor]) -> None:
    """Refuse a bias that the config has no place for. transformers would drop it with only a warning."""
    loadable = loadable_shapes(model)
    if dropped := [name for name in biases if name not in loadable]:
        raise SelfcondError(
            f"the model's config has no place for {dropped[0]}, so loading would drop it; export from a "
            "model as from_pretrained gives it"
        )


def _save_model(model: PreTrainedModel, biases: dict[str, Tensor], folder: Path) -> None:
    generation = model.generation_config
    with ExitStack() as stack:
        # save_pretrained edits the config, and refuses some generation configs that it loads.
        patch(stack, model, "config", copy.deepcopy(model.config))
        patch(stack, model, "generation_config", GenerationConfig())
        # The forced values stay in fp32, so that a 16-bit checkpoint loaded in fp32 has them unrounded.
        model.save_pretrained(folder, state_dict=model.state_dict() | biases)
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    for shard in folder.glob("*.safetensors"):  # safetensors makes them private, whatever the umask.
        shutil.copymode(folder / "config.json", shard)


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    # llama.cpp's converter reads the SentencePiece model, which transformers does not write again.
    source = Path(str(getattr(tokenizer, "vocab_file", None) or tokenizer.init_kwargs.get("vocab_file")))
    if source.suffix == ".model" and source.is_file():
        shutil.copyfile(source, folder / source.name)
