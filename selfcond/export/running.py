"""`selfcond export` as one call, from a model that is yet to load."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.catalog.sources import Sources
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.export.folder import check_folder
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from selfcond.catalog.resolving import Resolver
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
    """Fold the sources, combined, into a checkpoint's weights. Returns the condition that was folded.

    Args:
        checkpoint: the model. Without a dtype, the export keeps the checkpoint's.
        sources: the concepts, tables or saved conditions.
        folder: a new or empty folder.
        recipe: how each source becomes a condition. Without k, the tuned one is used.
        plain_completion: export a chat model even if its replies break.

    Example:
        export_checkpoint(Checkpoint("openai-community/gpt2"), Sources(["football"]), "out", Recipe(k=30))
    """
    check_folder(folder := Path(folder).expanduser())
    if recipe.positions not in (None, "all") or recipe.forced_tokens is not None or recipe.skip_first:
        raise SelfcondError(NOT_EVERYWHERE)
    read = sources.read(recipe)
    if not recipe.positions and not all(getattr(source, "is_everywhere", True) for source in read):
        raise SelfcondError(NOT_EVERYWHERE)

    from selfcond.catalog.resolving import Resolver
    from selfcond.conditions.condition import combine
    from selfcond.export.writing import export
    from selfcond.model.tokens import can_chat

    as_written = replace(checkpoint, dtype=checkpoint.dtype or "auto")
    model, tokenizer = as_written.load()
    _check_model(Resolver(model, tokenizer, sources, read), recipe, folder)
    # Experts are found as every other command finds them, in fp32 on a CPU, whatever dtype is written.
    if reopen := bool(sources.concepts) and not checkpoint.dtype and _is_narrow_on_cpu(model):
        del model
        model, tokenizer = checkpoint.load()
    settings = [Setting(recipe)]
    if can_chat(tokenizer) and not plain_completion:  # this k was tried just as the export will run
        settings.insert(0, Setting(replace(recipe, positions="all"), chat=True))
    made = Resolver(model, tokenizer, sources, read).conditions([recipe], settings)
    condition = combine(*(part for (part,) in made))
    if reopen:
        del model
        model, tokenizer = as_written.load()
    export(model, tokenizer, condition, folder, plain_completion=plain_completion)
    return condition


def _check_model(resolver: Resolver, recipe: Recipe, folder: Path) -> None:
    """Refuse what can be known before any experts are found."""
    from selfcond.export.biases import check_some_bias
    from selfcond.export.folding import check_foldable
    from selfcond.model.anatomy import unwrap

    model, layout = unwrap(resolver.model), resolver.fit.layout
    check_foldable(model, layout)
    if resolver.sources.concepts and recipe.forces_value and recipe.k != 0 and recipe.strength:
        check_some_bias(model, layout, [site.name for site in resolver.sites])
    check_folder(folder, sum(weight.nbytes for weight in model.parameters()))


def _is_narrow_on_cpu(model: torch.nn.Module) -> bool:
    weight = next(model.parameters())
    return weight.is_cpu and weight.element_size() < 4
