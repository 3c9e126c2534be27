import warnings

import pytest

import selfcond
from tests.conformance.families import FAMILIES, build
from tests.models import PETS


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tokenizer, tmp_path_factory):
    """The checkpoint as it would ship."""
    folder = tmp_path_factory.mktemp("checkpoint")
    build(family).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if FAMILIES[family].vision:
        (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return folder


@pytest.fixture(scope="module")
def model(folder, device):
    model, _ = selfcond.load_model(str(folder), device=str(device), dtype="fp32")
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the only attention in transformers that applies a soft cap
    return model


@pytest.fixture(scope="module")
def experts(model, tokenizer):
    with warnings.catch_warnings(action="ignore", category=selfcond.SelfcondWarning):
        return selfcond.find_experts(model, tokenizer, PETS)
