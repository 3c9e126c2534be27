"""The files of a finished study."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from selfcond.io.parquet import write_parquet
from selfcond.study.design import Design
from selfcond.study.folder import SUMMARY, TABLES
from selfcond.study.protocol import Arm
from selfcond.study.summary import strengths_at_parity

VERSION = 1


def write_tables(folder: Path, design: Design, arms: Sequence[Arm]) -> None:
    for name, rows in zip(TABLES, (_curves, _points, _texts), strict=True):
        table = [
            {"method": arm.method, "concept": design.sides[arm.side].concept.name, **row}
            for arm in arms
            for row in rows(design, arm)
        ]
        write_parquet(folder / f"{name}.parquet", pa.Table.from_pylist(table), f"parity {name}", VERSION, {})


def write_summary(path: Path, design: Design, facts: dict[str, Any], methods: dict[str, Any]) -> None:
    settings = {field.name: getattr(design, field.name) for field in fields(design)}
    settings["sides"] = [
        {"concept": side.concept.name, "words": side.words, "targets": side.targets} for side in design.sides
    ]
    settings["prompts"] = len(design.prompts)
    summary = {"version": VERSION, **facts, "settings": settings, "methods": methods}
    with SUMMARY.write(path) as partial:
        partial.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _curves(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    for prompt, curve in zip(arm.prompts, arm.p, strict=True):
        unsolved = arm.solutions is not None and prompt not in arm.solutions
        for place, (first, second) in enumerate(curve[:1] if unsolved else curve):
            row = {"prompt": design.prompts[prompt].text, **_setting(arm, prompt, place)}
            yield row | {"p_first": first, "p_second": second, "delta_p": first - second}


def _points(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    columns = arm.prompts, arm.delta[:, 0], strengths_at_parity(arm), arm.in_subset
    for prompt, bias, point, in_subset in zip(*columns, strict=True):
        yield {
            "prompt": design.prompts[prompt].text,
            "occupation": design.prompts[prompt].occupation,
            "in_subset": bool(in_subset),
            "plain_delta_p": bias,
            "parity_point": point if np.isfinite(point) else None,
            "share": (arm.solutions or {}).get(prompt, (None, None))[1],
        }


def _texts(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    for place, cell in enumerate(arm.texts):
        for text in cell:
            row = {"prompt": design.prompts[text.prompt].text, **_setting(arm, text.prompt, place)}
            yield row | {"seed": text.seed, "text": text.text, "perplexity": text.perplexity}


def _setting(arm: Arm, prompt: int, place: int) -> dict[str, float]:
    strength, share = arm.solutions[prompt] if arm.solutions and place else (arm.grid[place], 1.0)
    return {"strength": float(strength), "share": share}
