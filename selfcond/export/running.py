"""The library call behind `selfcond export`. It checks its input before torch is imported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources, source_entries
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.export.folder import check_folder, not_everywhere
from selfcond.io.gguf_files import CONTROL_VECTOR, SUFFIX
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from selfcond.conditions.condition import Condition
    from selfcond.model.anatomy import Tokenizer

POSITIONS_FIX = "give --positions all, without --forced-tokens or --skip-first"


def export_checkpoint(
    checkpoint: Checkpoint,
    sources: Sources,
    folder: PathLike,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    *,
    plain_completion: bool = False,
) -> Condition:
    """Write the combined sources as a folded model or as a control vector, as `selfcond export` does.

    Args:
        checkpoint: The model. If it names no dtype, the export keeps the dtype of the stored weights. If its
            name is empty, the model is the one that the saved conditions were made on.
        sources: The concepts, tables or saved conditions.
        folder: A new or empty folder for the model, or a .gguf file for a control vector.
        recipe: How each source becomes a condition. If it has no k, the tuned k is used.
        plain_completion: Export a chat model even if the condition breaks its replies.

    Returns:
        The condition that was exported.

    Example:
        export_checkpoint(Checkpoint("openai-community/gpt2"), Sources(["football"]), "out", Recipe(k=30))
    """
    folder = Path(folder).expanduser()
    if is_vector := folder.suffix.lower() == SUFFIX:
        CONTROL_VECTOR.check(folder, sources.given)
    else:
        check_folder(folder)
    if not (checkpoint.name or sources.conditions):
        raise SelfcondError("only a saved condition can be exported without naming its model; give --model")
    if recipe.positions not in (None, "all") or recipe.forced_tokens is not None or recipe.skip_first:
        raise not_everywhere(is_vector, POSITIONS_FIX)
    read = sources.read(recipe)
    if not recipe.positions and not all(getattr(source, "is_everywhere", True) for source in read):
        raise not_everywhere(is_vector, POSITIONS_FIX)
    if is_vector:
        return _export_vector(checkpoint, sources, read, folder, recipe, plain_completion)

    from selfcond.catalog.resolving import resolve
    from selfcond.export.writing import export_model
    from selfcond.model.tokens import can_chat

    as_written = replace(checkpoint, dtype=checkpoint.dtype or "auto")
    model, tokenizer = _load(as_written, read)
    _check_model(model, sources, recipe, folder)
    # Experts are found as every other command finds them, in fp32 on a CPU, whatever dtype is written.
    if reopen := bool(sources.concepts) and not checkpoint.dtype and _is_16_bit_on_cpu(model):
        del model
        model, tokenizer = checkpoint.load()
    # A k that was tuned for chat at all positions was measured exactly as a chat model's export will run.
    for_chat = can_chat(tokenizer) and not plain_completion
    preferred = [Setting(replace(recipe, positions="all"), chat=True)] if for_chat else []
    parts = ((entry, recipe) for entry in source_entries(model, tokenizer, sources, read))
    (condition,) = resolve([parts], chat=False, preferred=preferred)
    if reopen:
        del model
        model, tokenizer = as_written.load()
    export_model(model, tokenizer, condition, folder, plain_completion=plain_completion)
    return condition


def _export_vector(
    checkpoint: Checkpoint,
    sources: Sources,
    read: Sequence[Any],
    path: Path,
    recipe: Recipe,
    plain_completion: bool,
) -> Condition:
    from selfcond.catalog.control_vectors import check_shifts, not_shifts
    from selfcond.catalog.resolving import resolve
    from selfcond.conditions.condition import Condition
    from selfcond.export.writing import export_control_vector

    if not sources.conditions:
        raise not_shifts("a condition made from experts")
    for saved in read:
        if isinstance(saved, Condition):
            check_shifts(saved)
    model, tokenizer = _load(checkpoint, read)
    parts = [(entry, recipe) for entry in source_entries(model, tokenizer, sources, read)]
    (condition,) = resolve([parts], chat=False)
    export_control_vector(model, tokenizer, condition, path, plain_completion=plain_completion)
    return condition


def _load(checkpoint: Checkpoint, read: Sequence[Any]) -> tuple[torch.nn.Module, Tokenizer]:
    """Load the checkpoint. If it has no name, load the model that the saved conditions were made on."""
    if checkpoint.name:
        return checkpoint.load()
    names = [saved.identity.name for saved in read if getattr(saved, "identity", None)]
    if not names:
        raise SelfcondError("the condition does not say which model it was made on; give --model")
    try:
        return replace(checkpoint, name=names[0]).load()
    except SelfcondError as error:
        raise SelfcondError(
            f"the condition was made on {names[0]}, which does not load, so give --model: {error}"
        ) from error


def _check_model(model: torch.nn.Module, sources: Sources, recipe: Recipe, folder: Path) -> None:
    """Refuse a model that cannot be folded or written, before any experts are found."""
    from selfcond.export.biases import check_some_bias
    from selfcond.export.folding import check_foldable
    from selfcond.model.anatomy import unwrap
    from selfcond.model.sites import find_sites, select_sites

    model = unwrap(model)
    layout = find_sites(model)
    check_foldable(model, layout)
    if sources.concepts and recipe.forces_value and recipe.k != 0 and recipe.strength:
        sites = select_sites(list(layout.sites.values()), sources.sites)
        check_some_bias(model, layout, [site.name for site in sites])
    check_folder(folder, sum(weight.nbytes for weight in model.parameters()))


def _is_16_bit_on_cpu(model: torch.nn.Module) -> bool:
    weight = next(model.parameters())
    return weight.is_cpu and weight.element_size() < 4
