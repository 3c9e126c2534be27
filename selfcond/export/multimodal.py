"""Exporting the rest of a multimodal checkpoint, such as its vision tower and its processor's files."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.model.loading import ModelFiles, loaded_from
from selfcond.model.private_api import optional_file
from selfcond.model.skeleton import Skeleton

COMPARED_ROWS = 8  # This many rows of each matrix are compared to tell revisions apart.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def multimodal_source(model: PreTrainedModel) -> Path | None:
    """Return the folder of the multimodal checkpoint that the model came from, if there is one."""
    if not (name := str(model.name_or_path)):
        return None
    if known := loaded_from(model) or (Path(name) if Path(name).is_dir() else None):
        folders = [known]
    else:  # transformers keeps no record of the revision that it loaded.
        cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        folders = sorted(cache.glob("*"))
    folders = [folder for folder in folders if (folder / "config.json").is_file()]
    holding = [folder for folder in folders if _is_whole(model) or _holds_as_part(folder, model)]
    if not holding and (folders or not (_is_whole(model) or _may_be_part(model))):
        return None
    found = holding if known else _with_same_weights(model, holding)
    if not found or (len(found) > 1 and len({_contents(name, folder) for folder in found}) > 1):
        raise SelfcondError(
            f"cannot tell which files of {name!r} the model was loaded from, and an export takes the vision "
            "tower and the processor's files from there; put that folder back, or load the model with "
            'selfcond.load_model; to export only what is loaded, set model.name_or_path = ""'
        )
    return found[0]


def _is_whole(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is not model.config


def _may_be_part(model: PreTrainedModel) -> bool:
    """Whether AutoModelForCausalLM makes a model of this class from a multimodal checkpoint."""
    classes = map(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return type(model).__name__ in classes


def _holds_as_part(folder: Path, model: PreTrainedModel) -> bool:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):  # It needs code of its own, so it is none of transformers' wrappers.
        return False
    return type(getattr(config, "text_config", None)) is type(model.config)


def _with_same_weights(model: PreTrainedModel, folders: list[Path]) -> list[Path]:
    """Return the folders that share the most matrices with the model, which may have been trained since."""
    own, counts = dict(model.named_parameters()), {}
    for folder in folders:
        stored = Skeleton(str(folder), list(map(str, folder.glob("*.safetensors")))).model
        counts[folder] = sum(
            torch.equal(weight[:COMPARED_ROWS].to(own[name]), own[name][:COMPARED_ROWS])
            for name, weight in stored.named_parameters()
            if name in own and not weight.is_meta
        )
    return [folder for folder in folders if counts[folder] == max(*counts.values(), 1)]


def _contents(name: str, folder: Path) -> object:
    """Return a key that is equal for revisions with the same files, which the hub's cache stores once."""
    files = [folder / "config.json", *folder.glob("*.safetensors"), *_processor_files(name, folder)]
    return frozenset((file.name, file.resolve()) for file in files)


def whole_model(
    model: PreTrainedModel, biases: dict[str, Tensor], source: Path | None
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """Put a language model back inside its multimodal checkpoint, and rename `biases` to match."""
    if source is None or _is_whole(model):
        return model, biases
    with ModelFiles(str(source)).loading("weights"):
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            source, dtype=model.dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    whole, info = loaded
    if missing := info["missing_keys"]:  # transformers has filled them with random numbers.
        message = f"{model.name_or_path} lacks weights such as {min(missing)}"
        warnings.warn(f"{message}, so only its language model is exported", SelfcondWarning, stacklevel=3)
        return model, biases
    blocks = model.get_decoder()
    old, new = (
        next(n for n, m in owner.named_modules() if type(m) is type(blocks)) for owner in (model, whole)
    )
    whole.set_submodule(new, blocks)
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config, whole.generation_config = copy.deepcopy(model.config), model.generation_config
    return whole, {new + name.removeprefix(old): bias for name, bias in biases.items()}


def copy_processor(name: str, source: Path, folder: Path) -> None:
    """Copy the processor's files. Loading the processor would need packages for images and audio."""
    for file in _processor_files(name, source):
        shutil.copyfile(file, folder / file.name)


def _processor_files(name: str, source: Path) -> list[Path]:
    if source.parent.name == "snapshots" and not Path(name).is_dir():
        for file in PROCESSOR_FILES:  # Loading a model from the hub has not fetched these.
            try:
                optional_file(name, file, source.name, raises_http_errors=True)
            except OSError as error:
                raise SelfcondError(
                    f"cannot fetch the processor's files from {name!r}, where the model came from; check "
                    "the network"
                ) from error
    return [source / file for file in PROCESSOR_FILES if (source / file).is_file()]
