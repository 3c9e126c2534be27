"""The part in each vLLM worker, which hooks the model, checks that the hooks run, and fills their tables."""

import re
from collections import defaultdict
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from selfcond.conditions.bank import MAX_UNITS, UNFORCED, Bank, Capacity, Tables
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.model.sites import Site, find_sites, select_sites
from selfcond.vllm.admission import Report
from selfcond.vllm.methods import Method, wrap
from selfcond.vllm.placing import Place, Placer, UnforcibleSite, keeps_order
from selfcond.vllm.rows import RunningRequests
from selfcond.vllm.served import served_skeleton
from selfcond.vllm.settings import PluginSettings
from selfcond_kernels.overwrite import overwrite_merged_

# The key is the address of a hook's `parts`.
_hooks: WeakValueDictionary[int, "Hook"] = WeakValueDictionary()
# The default room is at least MIN_UNITS, and holds this many conditions that force every unit.
MIN_UNITS, WHOLE_MODELS = 3 << 20, 4
MIN_SLOTS = 1024  # Conditions stay on the workers between batches, so there are more slots than rows.
# The tables are larger than the room by this share. Full ones would be packed anew for every new condition.
SPARE = 1 / 8
PROBE_TOKENS, PROBE_SITES = 129, 16


class Hook:
    """Forces the sites in one module's output.

    A compiled graph holds only the call and `parts`, so all blocks compile alike and a probe sees the hook
    run.
    """

    def __init__(self, module: Any, parts: Tensor, slots: Tensor, tables: Tables) -> None:
        self.parts, self.slots, self.tables = parts, slots, tables
        self.is_on = True
        # During a probe, it collects the shape of each output.
        self.seen: list[tuple[int, int]] | None = None
        _hooks[parts.data_ptr()] = self
        module.selfcond_parts = parts
        module.register_forward_hook(_after_forward)

    def force(self, z: Tensor) -> None:
        if not self.is_on:
            return
        z = z.view(-1, z.shape[-1])
        if self.seen is not None:
            self.seen.append((len(z), z.shape[1]))
        # Otherwise its rows are not tokens, and the probe will turn the hook off.
        elif len(z) <= len(self.slots):
            spans, *entries = self.tables
            overwrite_merged_(z, self.slots[: len(z)], spans, self.parts, *entries)


def _after_forward(module: Any, inputs: Any, output: Any) -> None:
    z = output[0] if isinstance(output, tuple) else output
    (_force_op if torch.compiler.is_compiling() else _force)(z, module.selfcond_parts)


def _force(z: Tensor, parts: Tensor) -> None:
    _hooks[parts.data_ptr()].force(z)


_force_op = torch.library.custom_op("selfcond::force_", _force, mutates_args=("z",))
_force_op.register_fake(lambda z, parts: None)


class Extension:
    """vLLM mixes this into its worker's class, and calls its methods by name on every rank."""

    model_runner: Any
    selfcond: "WorkerForcing"

    def init_worker_extension(self) -> None:
        wrap(self.model_runner, "load_model", partial(_load_model, self))

    def selfcond_probe(self) -> None:
        self.selfcond.probe()

    def selfcond_report(self) -> Report:
        own = self.selfcond
        largest = torch.finfo(own.runner.dtype).max
        return Report(refused=own.refused, slots=own.slot_count, units=own.units, largest=largest)


def _load_model(worker: Extension, load: Method, *args: Any, **kwargs: Any) -> None:
    load(*args, **kwargs)
    # This must come before vLLM measures its memory and compiles.
    worker.selfcond = WorkerForcing(worker.model_runner)


class WorkerForcing:
    """Forces conditions in one worker. No table ever moves, so compiled code and CUDA graphs see new ones."""

    def __init__(self, runner: Any) -> None:
        self.runner, settings = runner, PluginSettings.of(runner.vllm_config)
        skeleton = served_skeleton(runner.vllm_config)
        layout = find_sites(skeleton.model)
        self.refused = dict.fromkeys(layout.sites, "this server's SELFCOND_SITES leaves out")
        self.places: dict[Site, Place] = {}
        placer = Placer(runner.get_model(), skeleton, layout)
        for site in select_sites(list(layout.sites.values()), settings.sites):
            try:
                self.places[site] = placer.place(site)
                del self.refused[site.name]
            except UnforcibleSite as why:
                self.refused[site.name] = str(why)
        all_units = sum(site.width for site in layout.sites.values())
        self.units = settings.units or max(MIN_UNITS, WHOLE_MODELS * all_units)
        self.slot_count = max(MIN_SLOTS, runner.max_num_reqs)
        entries = min(int(self.units * (1 + SPARE)), MAX_UNITS)
        self.bank = Bank(skeleton.model, self.slot_count, Capacity(entries, None))
        self.rows = RunningRequests(self.bank, runner.max_num_reqs, runner.max_num_tokens)
        self.slots = torch.full((runner.max_num_tokens,), UNFORCED, dtype=torch.int32, device=runner.device)
        # Steps are padded to a few sizes, and slicing takes longer than the copy, so the slices are kept.
        on_host = torch.from_numpy(self.rows.slots)
        self._first_slots = lru_cache(1024)(lambda count: (on_host[:count], self.slots[:count]))
        self.hooks = self._hook()
        wrap(runner, "prepare_inputs", self._prepare_inputs)

    def _hook(self) -> dict[Any, Hook]:
        numbers = {site.name: number for number, site in enumerate(self.bank.sites)}
        parts: dict[Any, list[tuple[int, ...]]] = defaultdict(list)
        for site, place in self.places.items():
            parts[place.module] += [(numbers[site.name], *part) for part in place.parts]
        tables = self.bank.on(self.slots.device)
        addends = {place.module for place in self.places.values() if place.is_addend}
        unshifted = tables._replace(shift=torch.zeros_like(tables.shift)) if addends else tables
        return {
            module: Hook(
                module, self.slots.new_tensor(own), self.slots, unshifted if module in addends else tables
            )
            for module, own in parts.items()
        }

    def _prepare_inputs(self, prepare: Method, step: Any, *args: Any, **kwargs: Any) -> Any:
        """Update the slots. In a step that runs as a CUDA graph, the plugin does nothing else in a worker."""
        batch = prepare(step, *args, **kwargs)
        if step.scheduled_new_reqs:
            if changes := getattr(step, "selfcond", None):  # vLLM's own warm-up steps carry no changes.
                self.rows.apply(changes)
            self.rows.assign(step.scheduled_new_reqs, self.runner.req_states.req_id_to_index)
        padded = batch.num_tokens_after_padding
        if self.rows.update(
            batch.idx_mapping_np, batch.num_computed_tokens_np, batch.num_scheduled_tokens, padded
        ):
            self._send_slots(padded)
        return batch

    def _send_slots(self, count: int) -> None:
        source, target = self._first_slots(count)
        async_tensor_h2d(source, out=target)

    @torch.inference_mode()
    def probe(self) -> None:
        """Refuse each site that cannot be forced correctly, and then force some sites as a request would."""
        for tokens in (min(PROBE_TOKENS, len(self.slots)), 1):  # Small batches may use other kernels.
            self._refuse_idle(tokens)
        self._refuse_reordered()
        live = [site.name for site in self.places if site.name not in self.refused][-PROBE_SITES:]
        if not (live and self._changes_output(live)):
            raise SelfcondError(
                "selfcond's probe changed nothing, so conditions would not either; delete vLLM's compile "
                "cache, or try --enforce-eager or --model-impl transformers. If SELFCOND_SITES names only "
                "queries, keys or values, which the probe cannot see, add another site"
            )

    def _refuse_idle(self, tokens: int) -> None:
        for hook in self.hooks.values():
            hook.seen = []
        # A profiling run takes the compiled code, but no CUDA graph, in which Python could see nothing.
        rows = len(self.runner._dummy_run(tokens, skip_attn=True, is_profile=True)[0])
        for site, place in self.places.items():
            hook = self.hooks[place.module]
            if hook.seen != [(rows, place.width)]:
                self.refused[site.name] = "vLLM does not run as a layer of its own on every token"
                hook.is_on = False
        for hook in self.hooks.values():
            hook.seen = None

    def _refuse_reordered(self) -> None:
        is_ordered: dict[str, bool] = {}  # A layer is loaded alike in every block.
        for site, place in self.places.items():
            if (kind := re.sub(r"\.\d+\.", ".", site.name)) not in is_ordered:
                is_ordered[kind] = keeps_order(place, site, self.runner.dtype, self.slots.device)
            if not is_ordered[kind]:
                self.refused[site.name] = "has its units in another order in vLLM's form of this model"

    def _changes_output(self, sites: list[str]) -> bool:
        count = len(sites)
        condition = Condition.from_entries(sites, [0] * count, [0] * count, [7] * count)
        outputs = []
        for slot in (self.bank.acquire(condition), UNFORCED):
            self.bank.upload()
            self.rows.slots.fill(slot)
            self._send_slots(len(self.slots))
            outputs.append(self._decode_one_token())
        self.bank.release(condition)
        if not all(output.isfinite().all() for output in outputs):  # NaN would differ even from itself
            raise SelfcondError(
                "the model gave NaN or infinity in selfcond's probe, so the probe cannot tell whether "
                "conditions work; check the checkpoint, or try --dtype bfloat16"
            )
        return not torch.equal(*outputs)

    def _decode_one_token(self) -> torch.Tensor:
        """Return the last hidden state of a dummy decode step, which uses a CUDA graph if requests would."""
        prepare = self.runner.prepare_dummy_attn
        wrap(self.runner, "prepare_dummy_attn", _without_padding)
        try:
            return self.runner._dummy_run(1, uniform_decode=True)[1].clone()
        finally:
            self.runner.prepare_dummy_attn = prepare


def _without_padding(prepare: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM marks dummy tokens as padding, and on CUDA a router sends padding to no expert."""
    batch.is_padding.fill_(False)
    return prepare(batch, *args, **kwargs)
