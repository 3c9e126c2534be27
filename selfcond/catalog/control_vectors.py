"""Converting between a control vector, which shifts blocks' outputs, and a condition, which shifts sites.

Adding v at a block's last site adds gain * v to the block's output, unless a norm lies between them. The
site and the gain are found by running the model. A file that selfcond wrote records them, so it needs none.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn
from transformers import CONFIG_MAPPING

from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.io.gguf_files import ControlVector
from selfcond.model.anatomy import text_config, unwrap
from selfcond.model.identity import Identity
from selfcond.responses.means import find_stream

LLAMA_CPP_FAMILIES = {"mistral": "llama", "mixtral": "llama"}  # llama.cpp has other names for these.
_FIX = "make a condition of shifts alone with `selfcond steer --ways shift --foldable`"


class ResidualStream:
    """One model's blocks, with the site and the gain through which each block's output can be shifted."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrap(model)
        self.checker = ConditionChecker(self.model)
        with Runner(self.model, "a control vector", fast_linears=False) as runner:
            found = find_stream(runner, [runner.layout.sites[name] for name in self.checker.forcible])
        # llama.cpp numbers the blocks of one list. A vision tower's blocks do not run, so they are not here.
        paths = [block.output.name.rpartition(".") for block in found]
        lists = {path[0] for path in paths}
        self.blocks = {int(p[2]): b for p, b in zip(paths, found, strict=True)} if len(lists) == 1 else {}

    def to_condition(self, vector: ControlVector, any_model: bool = False) -> Condition:
        """Return the condition that adds the vector's directions to this model's blocks."""
        what, model = f"the control vector {vector.name}", self.checker.identity.name
        if not any_model:
            self._check_hint(vector)
        sites = {}
        for index, direction in vector.directions.items():
            if (block := self.blocks.get(index)) is None:
                raise SelfcondError(
                    f"{what} shifts block {index}, counted from 0, and {model} has no such block among its "
                    f"{len(self.blocks)}; give the model that the vector was made for"
                )
            if len(direction) != block.output.width:
                raise SelfcondError(
                    f"{what} has {len(direction):,} values for block {index}, and the hidden size of {model} "
                    f"is {block.output.width:,}; give the model that the vector was made for"
                )
            if not block.gain:
                raise SelfcondError(
                    f"{what} cannot be added to {model}, since a norm lies between {block.projection.name} "
                    "and its block's output; run it in llama.cpp, or make a condition with `selfcond steer`"
                )
            sites[index] = block.projection.name, block.gain
        return _shifts(vector, sites, self.checker.identity)

    def to_vector(self, condition: Condition) -> ControlVector:
        """Return the control vector that changes this model as the condition does at every position."""
        check_shifts(condition)
        self.checker.check(condition)
        indices = {block.projection.name: index for index, block in self.blocks.items()}
        directions, sites = {}, {}
        for layer, units, _, shift in condition.by_site():
            if (index := indices.get(layer)) is None:
                raise SelfcondError(
                    f"a control vector shifts only blocks' outputs, and {layer} is not a block's last site; "
                    f"export to a folder, or {_FIX}"
                )
            block = self.blocks[index]
            if not block.gain:
                raise SelfcondError(
                    f"a norm lies between {layer} and its block's output, so no control vector equals a "
                    "shift there; use the condition with `selfcond serve` or the vLLM plugin"
                )
            if index == 0:
                raise SelfcondError(
                    f"llama.cpp cannot shift the first block, which holds {layer}; shift only later blocks"
                )
            directions[index] = np.zeros(block.output.width, np.float32)
            directions[index][units] = shift * block.gain
            sites[index] = layer, block.gain
        facts = {"name": condition.name, "identity": asdict(self.checker.identity), "sites": sites}
        hint = text_config(self.model).model_type
        return ControlVector(condition.name, dict(sorted(directions.items())), hint, facts)

    def _check_hint(self, vector: ControlVector) -> None:
        """Refuse a vector that names another family. A name that transformers does not know says nothing."""
        family, hint = text_config(self.model).model_type, vector.model_hint
        names = {family, family.removesuffix("_text"), LLAMA_CPP_FAMILIES.get(family)}
        if hint in CONFIG_MAPPING and hint not in {*names, self.model.config.model_type}:
            raise SelfcondError(
                f"the control vector {vector.name} was made for a {hint} model, and "
                f"{self.checker.identity.name} is a {family} model; give its own model, or "
                "pass --any-model (in Python, any_model=True)"
            )


def check_shifts(condition: Condition) -> None:
    """Refuse a condition that cannot be a control vector on any model."""
    if not len(condition):
        raise SelfcondError("the condition changes no unit, so there is no control vector; give a strength")
    if (condition.scale != 1).any():
        raise not_shifts(f"the condition {condition.name}".strip())


def not_shifts(what: str) -> SelfcondError:
    return SelfcondError(
        f"{what} overwrites or scales units, and a control vector can only add to them; export to a folder, "
        f"or {_FIX}"
    )


def recorded_condition(vector: ControlVector) -> Condition:
    """Return the condition of a vector that selfcond wrote, by the sites and gains that it records."""
    facts: Any = vector.facts
    try:
        sites = {int(index): (str(site), float(gain)) for index, (site, gain) in facts["sites"].items()}
        return _shifts(vector, sites, Identity(**facts["identity"]), str(facts["name"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SelfcondError(f"the control vector {vector.name} is damaged; export it again") from error


def _shifts(
    vector: ControlVector, sites: Mapping[int, tuple[str, float]], identity: Identity, name: str = ""
) -> Condition:
    """`sites` has each block's site and gain. As in llama.cpp, the result shifts a chat's prompt too."""
    directions = vector.directions
    layers = np.repeat([sites[index][0] for index in directions], list(map(len, directions.values())))
    units = np.concatenate([np.arange(len(direction)) for direction in directions.values()])
    with np.errstate(all="ignore"):  # A damaged gain may give values that `from_entries` refuses.
        shift = np.concatenate([direction / sites[index][1] for index, direction in directions.items()])
    facts = {"name": name or vector.name, "identity": identity, "positions": "all"}
    return Condition.from_entries(layers.tolist(), units, np.ones_like(shift), shift, **facts)
