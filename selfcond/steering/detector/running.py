"""`selfcond score` as one call. Bad input is refused before the model is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources
from selfcond.concepts.building.inputs import read_cells
from selfcond.concepts.tables import naming_options
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.io.delimited import read_rows, starts_as_table
from selfcond.io.reading import TABLE_SUFFIXES, PathLike, as_list, numbered_lines, read_text, suffix_of
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from selfcond.steering.detector.scores import Scores


def score_texts(
    checkpoint: Checkpoint,
    experts: Sources | Sequence[PathLike],
    texts: Sequence[str] | Path,
    *,
    text_column: str | None = None,
    any_model: bool = False,
    **settings: Any,
) -> Scores:
    """Score texts for concepts, saved conditions or saved tables, for a result [texts, concepts].

    Args:
        checkpoint: The model that reads the texts.
        experts: The files of one or more tables of experts, or `Sources` that name files of any kind.
        texts: The texts, or the `Path` of a file with one on each line, or of a table of them.
        text_column: That table's column, by default "text". Naming one makes any file a table.
        any_model: Whether to accept files that were made on another model with the same layers.
        settings: As for `selfcond.score`.

    Example:
        score_texts(Checkpoint("openai-community/gpt2"), Sources(concepts=["football"]), Path("news.txt"))
    """
    if isinstance(texts, Path):
        texts = read_texts(texts.expanduser(), text_column)
    elif text_column is not None:
        raise SelfcondError(
            "--text-column names a column of --texts; leave it out, or use --concept-column for a concept"
        )
    texts = as_list(texts, "texts")
    sources = experts if isinstance(experts, Sources) else Sources(experts=experts)
    try:
        read = replace(sources, any_model=any_model or sources.any_model).read(Recipe())
    except SelfcondError as error:  # In every other command, --text-column names the concept's column.
        raise SelfcondError(str(error).replace("--text-column", "--concept-column")) from None

    from selfcond.conditions.condition import Condition
    from selfcond.io.gguf_files import ControlVector
    from selfcond.steering.detector.probe import require_detector
    from selfcond.steering.detector.scoring import score

    if vector := next((own for own in read if isinstance(own, ControlVector)), None):
        raise SelfcondError(
            f"the control vector {vector.name} carries no detector; give --concept or --experts"
        )
    concepts: list[Any] = [require_detector(own) if isinstance(own, Condition) else own for own in read]
    settings = {"store": sources.finding.get("store")} | settings
    return score(*checkpoint.load(), concepts, texts, **settings)


def read_texts(path: Path, column: str | None = None) -> list[str]:
    """Every line of a text file that is not blank, or one column of a table."""
    if column is not None or suffix_of(path) in TABLE_SUFFIXES:
        with naming_options("text"):
            texts = [text for (text,) in read_cells(path, [column or "text"])]
    elif starts_as_table(content := read_text(path), "text"):  # Spreadsheets also save tables as .txt.
        cells = read_rows(path, ["text"], text=content)
        texts = cells.columns["text"]
        for number, text in zip(cells.lines, texts, strict=True):
            if not text.strip():
                raise SelfcondError(f"{path}, line {number}: the text is blank; fill it in or remove the row")
    else:
        texts = [line for _, line in numbered_lines(path, content)]
    if not texts:
        raise SelfcondError(f"{path} holds no texts; give one on each line")
    return texts
