"""From what the user names (a file, two files, a folder, a bundled name) to a concept."""

import json
from pathlib import Path

from selfcond.concepts.bundled import bundled_names, load_bundled
from selfcond.concepts.concept import Concept
from selfcond.reading import PathLike, read_text


def load_concept(source: PathLike, negatives: PathLike | None = None) -> Concept:
    if source in bundled_names():
        return load_bundled(str(source))
    data = json.loads(read_text(source))
    sentences = data["sentences"]
    name = data.get("concept", Path(source).stem)
    return Concept(
        name, sentences["positive"], sentences["negative"], data.get("group", ""), data.get("source", "")
    )


def concept_sources(source: PathLike) -> list[str]:
    return [str(source)]
