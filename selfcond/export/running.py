"""The library call behind `selfcond export`. It checks its input before torch is imported."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.catalog.sources import Sources, source_entries
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.export.folder import check_folder
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from selfcond.conditions.condition import Condition

NOT_EVERYWHERE = (
    "weights act on every position, so a `reply` or `prompt` condition cannot be folded, nor one that limits "
    "its tokens; give --positions all, without --forced-tokens or --skip-first"
)


def export_checkpoint(
    checkpoint: Checkpoint,
    sources: Sources,
    folder: PathLike,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    *,
    plain_completion: bool = False,
) -> Condition:
    """Fold the combined sources into a model's weights and write the model, as `selfcond export` does.

    Args:
        checkpoint: The model. If it names no dtype, the export keeps the dtype of the stored weights.
        sources: The concepts, tables or saved conditions.
        folder: A new or empty folder.
        recipe: How each source becomes a condition. If it has no k, the tuned k is used.
        plain_completion: Export a chat model even if the condition breaks its replies.

    Returns:
        The condition that was folded.

    Example:
        export_checkpoint(Checkpoint("openai-community/gpt2"), Sources(["football"]), "out", Recipe(k=30))
    """
    check_folder(folder := Path(folder).expanduser())
    if recipe.positions not in (None, "all") or recipe.forced_tokens is not None or recipe.skip_first:
        raise SelfcondError(NOT_EVERYWHERE)
    read = sources.read(recipe)
    if not recipe.positions and not all(getattr(source, "is_everywhere", True) for source in read):
        raise SelfcondError(NOT_EVERYWHERE)

    from selfcond.catalog.resolving import resolve
    from selfcond.export.writing import export_model
    from selfcond.model.tokens import can_chat

    as_written = replace(checkpoint, dtype=checkpoint.dtype or "auto")
    model, tokenizer = as_written.load()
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
