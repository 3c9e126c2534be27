"""Reading and writing llama.cpp's control vectors, which are GGUF files. This needs no torch.

The tensor `direction.N` is added to the output of block N, counted from 0, at every position.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfcond.errors import SelfcondError
from selfcond.io.outputs import CONDITION, Output, check_version
from selfcond.io.reading import excerpt

VERSION = 1  # This is the version of selfcond's own metadata.
SUFFIX = ".gguf"
ARCHITECTURE = "controlvector"
MODEL_HINT, LAYER_COUNT, OWN_KEY = f"{ARCHITECTURE}.model_hint", f"{ARCHITECTURE}.layer_count", "selfcond"
# A control vector for 126 blocks of 16,384 units has 8 MB, and is parsed in fewer than 1,000 reads.
MAX_BYTES = 64_000_000
MAX_READS = 5_000
_FIX = "give a control vector, as `selfcond export`, repeng and llama-cvector-generator write"


@dataclass(frozen=True, eq=False)
class ControlVector:
    """The content of a control vector's file. It names blocks, and no site."""

    name: str
    directions: Mapping[int, np.ndarray]  # float32 [width], by the block's index
    model_hint: str = ""  # The model's family, as transformers or llama.cpp names it.
    facts: Mapping[str, Any] | None = None  # Only a file that selfcond wrote has these.


def is_gguf(path: Path) -> bool:
    """Whether the path names a GGUF file. Released versions saved a Parquet condition under any name."""
    return path.suffix.lower() == SUFFIX and not CONDITION.holds(path)


def read_control_vector(path: Path) -> ControlVector:
    """Read a control vector, and refuse any other GGUF file."""
    metadata, tensors = _read(path)
    directions = {}
    for name, values in tensors.items():
        if not (match := re.fullmatch(r"direction\.(0|[1-9][0-9]{0,8})", name)):
            raise SelfcondError(f"{path} holds the tensor {excerpt(name)}, which is not a direction; {_FIX}")
        with np.errstate(over="ignore"):
            direction = np.array(values, np.float32).ravel()
        # As in llama.cpp, a matrix of one row counts as a vector.
        is_vector = values.shape[-1:] == direction.shape
        if values.dtype.kind != "f" or not is_vector or not np.isfinite(direction).all():
            raise SelfcondError(f"{name} in {path} is not a vector of finite floats; write the file again")
        directions[int(match[1])] = direction
    if not directions:
        raise SelfcondError(f"{path} holds no direction; {_FIX}")
    facts = None
    if OWN_KEY in metadata:
        try:
            facts = dict(json.loads(metadata[OWN_KEY]))
        except (ValueError, TypeError) as error:
            raise SelfcondError(f"the metadata of {path} is damaged; export it again") from error
        check_version(path, facts.pop("version", None), VERSION)
    return ControlVector(
        path.stem, dict(sorted(directions.items())), str(metadata.get(MODEL_HINT, "")), facts
    )


def write_control_vector(path: Path, vector: ControlVector) -> None:
    from gguf import GGUFWriter

    with CONTROL_VECTOR.write(path) as partial:
        writer = GGUFWriter(partial, ARCHITECTURE)
        writer.add_string(MODEL_HINT, vector.model_hint)
        writer.add_uint32(LAYER_COUNT, len(vector.directions))
        writer.add_string(OWN_KEY, json.dumps({"version": VERSION, **(vector.facts or {})}))
        for block, direction in vector.directions.items():
            writer.add_tensor(f"direction.{block}", direction)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a small GGUF file's metadata and tensors, by name."""
    from gguf import GGUFReader

    too_large = SelfcondError(f"{path} is damaged, or too large for a control vector, as a model is; {_FIX}")

    class LimitedReader(GGUFReader):
        """GGUFReader takes seconds for a model's vocabulary, and never ends on some damaged lengths."""

        reads = 0

        @property
        def data(self) -> Any:
            self.reads += 1
            if self.reads > MAX_READS:
                raise too_large
            return self.content

        @data.setter
        def data(self, mapped: Any) -> None:
            if mapped.nbytes > MAX_BYTES:
                raise too_large
            self.content = np.array(mapped)  # A server's file may be cut short while it is mapped.

    try:
        with np.errstate(over="raise"):
            reader = LimitedReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except OSError as error:
        raise SelfcondError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, LookupError, ArithmeticError, TypeError, RecursionError) as error:
        raise SelfcondError(f"{path} is empty, cut short, damaged or not GGUF; {_FIX}") from error
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}


def _added_metadata(path: Path) -> list[str]:
    ours = "general.architecture", MODEL_HINT, LAYER_COUNT, OWN_KEY
    # The reader lists the header's counts among the metadata, under names that start with "GGUF.".
    return [f"the metadata {k!r}" for k in _read(path)[0] if k not in ours and not k.startswith("GGUF.")]


CONTROL_VECTOR = Output(
    "a control vector", lambda path: read_control_vector(path).facts is not None, (SUFFIX,), _added_metadata
)
