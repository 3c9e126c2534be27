"""The parts of a multimodal checkpoint that its language model does not hold."""

import copy
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel
from transformers.utils import cached_file

from selfcond.errors import SelfcondError

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def whole_model(
    model: PreTrainedModel, biases: dict[str, Tensor]
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model inside the rest of its checkpoint, if it was loaded without that; and `biases` renamed."""
    name = str(model.name_or_path)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **_source(model)) if name else None
    except (OSError, ValueError):  # it was not loaded from a checkpoint that is still there
        config = None
    if type(getattr(config, "text_config", None)) is not type(model.config):
        return model, biases
    try:
        whole: Any = AutoModelForImageTextToText.from_pretrained(
            name, dtype=model.dtype, use_safetensors=True, trust_remote_code=False, **_source(model)
        )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise SelfcondError(
            f"the model is the language part of {name!r}, whose other parts do not load "
            f"({str(error).strip().splitlines()[0]}); mend that, so that the export can keep them"
        ) from error
    blocks = model.get_decoder()
    old, new = (
        next(n for n, m in owner.named_modules() if type(m) is type(blocks)) for owner in (model, whole)
    )
    whole.set_submodule(new, blocks)
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config, whole.generation_config = copy.deepcopy(model.config), model.generation_config
    return whole, {new + name.removeprefix(old): bias for name, bias in biases.items()}


def copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """The files are copied, since loading a processor needs packages that text does not."""
    name = str(model.name_or_path)
    if not name or model.config.get_text_config() is model.config:
        return
    for file in PROCESSOR_FILES:
        try:  # loading a model from the hub has not fetched these
            found = cached_file(
                name, file, revision=_source(model)["revision"], _raise_exceptions_for_missing_entries=False
            )
        except OSError as error:
            raise SelfcondError(
                f"cannot read the processor's files from {name!r}, where the model came from; put that "
                "folder back, or check the network"
            ) from error
        if found:
            shutil.copyfile(found, folder / file)


def _source(model: PreTrainedModel) -> dict[str, Any]:
    return {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
