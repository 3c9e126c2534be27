"""Works out how a block's layers are connected, from the values in its trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from selfcond.engine.attention import ScoreOptions
from selfcond.engine.lean.trace import TOKENS, LayerCall, Norm, Trace, Unrecognised, close
from selfcond.model.sites import Site

Sites = tuple[Site, ...]  # sites that read the same input, and whose outputs are concatenated


class NormLayer(NamedTuple):
    module: nn.Module
    norm: Norm


class Heads(NamedTuple):
    """Where the queries, keys or values lie in a merged output."""

    first: int
    heads: int
    stride: int
    dim: int
    norm: NormLayer | None = None  # applied to each head before the rotation

    def of(self, z: Tensor) -> Tensor:
        shape, strides = (len(z), self.heads, self.dim), (z.stride(0), self.stride, 1)
        return z.as_strided(shape, strides, z.storage_offset() + self.first)


class RotaryLayout(NamedTuple):
    columns: slice  # the columns of the model's cos and sin, one for each pair of dimensions
    interleaved: bool


@dataclass(frozen=True)
class Wiring:
    """The layers of a block that computes `x + multiplier * (attention(norm(x)) + mlp(norm(h)))`.

    `h` is x in a parallel block, and otherwise x with the attention's result added.
    """

    layer: int
    first_norm: NormLayer
    qkv: Sites
    heads: tuple[Heads, Heads, Heads]
    rotation: RotaryLayout | None
    scoring: ScoreOptions
    projection: Sites
    attention_norm: NormLayer | None  # applied to the attention's result
    second_norm: NormLayer
    is_parallel: bool  # whether the MLP reads the block's own input
    ups: Sites
    activation: str
    gate: slice  # the columns that are activated
    up: slice | None  # the columns that multiply the activated ones
    down: Sites
    mlp_norm: NormLayer | None
    multiplier: float
    tuple_length: int


def require(holds: object) -> None:
    if not holds:
        raise Unrecognised


def find_wiring(trace: Trace) -> Wiring:
    """Return a wiring that explains every call and the block's output, or raise `Unrecognised`."""
    require(len(trace.attentions) == 1 and trace.attentions[0].scoring.sinks is None)
    x, attention = trace.input, trace.attentions[0]
    before, after = trace.calls[: attention.after], trace.calls[attention.after :]
    first_norm, normed = _norm(before, x)
    qkv, z = _linears(before, normed)
    require(first_norm)
    q, q_source = _heads(before, z, attention.q)
    k, k_source = _heads(before, z, attention.k)
    v, v_source = _heads([], z, attention.v)
    require(close(v_source, attention.v) and _are_disjoint([q, k, v], z.shape[1]))
    require(
        (q.norm is None) == (k.norm is None) and (q.norm is None or (k.norm and q.norm.norm == k.norm.norm))
    )
    rotation = _rotation(
        torch.cat([q_source, k_source], 1), torch.cat([attention.q, attention.k], 1), trace.angles
    )
    projection, attended = _linears(after, attention.output)
    attention_norm, attended = _norm(after, attended)

    rest = before + after  # A parallel block may run its MLP first.
    gates = [call for call in rest if isinstance(call.kind, str)]
    linears = [call for call in rest if isinstance(call.kind, Site)]
    require(len(gates) == 1 and len(linears) > 1)
    rest = [call for call in rest if call is not gates[0]]
    mlp_input = _rows(linears[0].input)
    ups, u = _linears(rest, mlp_input)
    gate, activated = _columns(u, _rows(gates[0].input)), _rows(gates[0].output)
    product, up = _rows(linears[-1].input), None
    if not close(product, activated):
        starts = range(0, u.shape[1], activated.shape[1])
        options = (slice(start, start + activated.shape[1]) for start in starts if start != gate.start)
        up = next((part for part in options if close(product, activated * u[:, part])), None)
        require(up)
    down, mixed = _linears(rest, product)
    mlp_norm, mixed = _norm(rest, mixed)
    added = (attended + mixed).double()
    multiplier = round(float(((trace.output - x) * added).sum() / added.square().sum()), 7)
    multiplier = 1.0 if abs(multiplier - 1) < 1e-6 else multiplier
    require(close(trace.output, x + multiplier * (attended + mixed)))

    second_norm, is_parallel = first_norm, True
    if not close(mlp_input, normed):
        is_parallel = any(close(_rows(call.input), x) for call in rest)
        second_norm, again = _norm(rest, x if is_parallel else x + multiplier * attended)
        require(close(mlp_input, again))
    require(not rest)
    assert first_norm and second_norm and isinstance(gates[0].kind, str)
    first_half = first_norm, qkv, (q, k, v), rotation, attention.scoring, projection, attention_norm
    second_half = second_norm, is_parallel, ups, gates[0].kind, gate, up, down, mlp_norm
    fields = attention.layer, *first_half, *second_half, multiplier, trace.tuple_length
    return Wiring(*fields)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(TOKENS, -1)


def _take(calls: list[LayerCall], kind: type, source: Tensor) -> list[LayerCall]:
    """Remove and return the calls of a kind that read `source` [tokens, width]."""
    found = [c for c in calls if isinstance(c.kind, kind) and close(c.input.flatten(0, -2), source)]
    calls[:] = [call for call in calls if not any(call is other for other in found)]
    return found


def _norm(calls: list[LayerCall], source: Tensor) -> tuple[NormLayer | None, Tensor]:
    """Return the first norm that reads `source` and its output, or None and `source` if there is none."""
    if not (found := _take(calls, Norm, source)):
        return None, source
    first, *others = found
    calls += others
    assert isinstance(first.kind, Norm)
    return NormLayer(first.module, first.kind), _rows(first.output)


def _linears(calls: list[LayerCall], source: Tensor) -> tuple[Sites, Tensor]:
    found = _take(calls, Site, _rows(source))
    require(found)
    return tuple(call.kind for call in found), torch.cat([_rows(call.output) for call in found], 1)  # type: ignore[misc]


def _column(z: Tensor, values: Tensor) -> int | None:
    """Return the column of z at which token 0 holds the first two of `values`."""
    found = ((z[0, :-1] == values[0]) & (z[0, 1:] == values[1])).nonzero()
    return int(found[0]) if len(found) else None


def _columns(z: Tensor, part: Tensor) -> slice:
    first = _column(z, part[0]) or 0
    require(close(z[:, first : first + part.shape[1]], part))
    return slice(first, first + part.shape[1])


def _heads(calls: list[LayerCall], z: Tensor, seen: Tensor) -> tuple[Heads, Tensor]:
    """Return where in z the heads that attention saw come from, and their values before any rotation."""
    (_, count, dim), norm, normed, source = seen.shape, None, None, seen
    for call in calls:
        if isinstance(call.kind, Norm) and not call.kind.centred and call.input.shape[-1] == dim:
            for order in (0, 1), (1, 0):  # A model may normalize before or after it transposes the heads.
                given, made = (values[0].permute(*order, 2) for values in (call.input, call.output))
                if close(made[0], seen[0]) and getattr(call.module, "bias", None) is None:
                    norm, normed, source = NormLayer(call.module, call.kind), made, given
    calls[:] = [call for call in calls if not (norm and call.module is norm.module)]
    first, last = (_column(z, source[0, head]) for head in (0, -1))
    require(first is not None and last is not None and first <= last)
    heads = Heads(first, count, (last - first) // max(count - 1, 1) or dim, dim, norm)  # type: ignore[arg-type,operator]
    require(normed is None or close(heads.of(z), source))
    return heads, heads.of(z) if normed is None else normed


def _are_disjoint(parts: Sequence[Heads], width: int) -> bool:
    """Whether no column belongs to two of the parts. That matters because queries are rotated in place."""
    used = torch.cat([heads.of(torch.arange(width)[None]).flatten() for heads in parts])
    return int(used.bincount().max()) == 1


def _rotation(source: Tensor, seen: Tensor, angles: tuple[Tensor, ...]) -> RotaryLayout | None:
    if close(source, seen):
        return None
    require(angles)
    width = angles[0].shape[1]
    for columns in slice(width // 2), slice(0, width, 2), slice(width):
        cos, sin = (part[:, None, columns] for part in angles)
        pairs = cos.shape[2]
        for interleaved in (False, True) if 2 * pairs <= source.shape[2] else ():
            left = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
            right = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
            rotated, a, b = source.clone(), source[..., left], source[..., right]
            rotated[..., left], rotated[..., right] = a * cos - b * sin, b * cos + a * sin
            if close(rotated, seen):
                return RotaryLayout(columns, interleaved)
    raise Unrecognised
