"""`selfcond report`: from concept files and a named model to the atlas."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from selfcond.concepts import ConceptSet
from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint
from selfcond.report.page import PAGE, Detail, write_page


def write_report(
    checkpoint: Checkpoint,
    concepts: ConceptSet | PathLike | Iterable[PathLike],
    out: PathLike,
    detail: Detail | None = None,
    **responses: Any,
) -> dict[str, Any]:
    """Write the atlas of some concepts as one web page, as `selfcond report` does, and return its data.

    Args:
        checkpoint: The model.
        concepts: Files, folders and bundled names. A `ConceptSet` can also name columns and skip bad ones.
        out: The .html file. Only an earlier atlas is replaced.
        detail: How much the page holds about each concept.
        responses: `sites`, `pool`, `store`, `truncate` and `progress`, as for `find_experts`.

    Example:
        write_report(Checkpoint("openai-community/gpt2"), ["woman", "man"], "atlas.html", Detail(units=3))
    """
    given = ConceptSet.of(concepts)
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise SelfcondError(f"the report is one web page, not {out}; end --out in .html")
    PAGE.check(out, given.sources)
    loaded = given.load()

    from selfcond.report.atlas import build_atlas

    atlas = build_atlas(*checkpoint.load(), loaded, detail, on_error=given.skip, **responses)
    write_page(atlas, out)
    return atlas
