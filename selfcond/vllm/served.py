"""The served model as transformers sees it, against which tables and requests are checked."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vllm.exceptions import VLLMValidationError
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from selfcond.catalog.catalog import Catalog
from selfcond.catalog.parsing import UnreadableFolder
from selfcond.conditions.checker import ConditionChecker
from selfcond.errors import SelfcondError
from selfcond.model.anatomy import embedding_weight
from selfcond.model.skeleton import Skeleton
from selfcond.vllm.admission import CONDITION, Admission, Report
from selfcond.vllm.settings import PluginSettings, experts_folder

T = TypeVar("T")
# These load formats read local safetensors files.
SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors")


def served_skeleton(config: Any) -> Skeleton:
    """Return the served model's skeleton. Call it after vLLM has loaded the model, to avoid a download."""
    model, files = config.model_config, []
    if config.load_config.load_format in SAFETENSORS:
        files = DefaultModelLoader(config.load_config)._prepare_weights(
            model.model, None, model.revision, True, None
        )[1]
    skeleton = Skeleton(
        model.hf_config_path or model.model,
        [file for file in files if file.endswith(".safetensors")],
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
    )
    if embedding_weight(skeleton.model).is_meta and not PluginSettings.of(config).any_model:
        raise SelfcondError(
            f"tables cannot be checked against {model.model}, whose weights are not read from transformers' "
            "safetensors files; pass --load-format safetensors, or set SELFCOND_ANY_MODEL=1 to check only "
            "their shapes"
        )
    return skeleton


def open_admission(config: Any, reports: Sequence[Report]) -> Admission:
    model = served_skeleton(config).model
    served = config.model_config.served_model_name
    model.name_or_path = served  # Clients see this name in messages.
    catalog = Catalog(experts_folder(), ConditionChecker(model), PluginSettings.of(config).any_model)
    return Admission(catalog, reports)


def call_or_refuse(check: Callable[..., T], *arguments: Any) -> T:
    """Call a method of an `Admission`, and raise what is wrong with the request as vLLM's own error."""
    try:
        return check(*arguments)
    except UnreadableFolder:  # This is the server's error, not the client's.
        raise
    except SelfcondError as error:
        raise refusal(str(error)) from None


def refusal(message: str) -> Exception:
    """Return an error that vLLM answers with the status 400."""
    return VLLMValidationError(message, parameter=CONDITION)
