"""In each of vLLM's workers: hooks the model, proves that the hooks run, and fills their tables."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d

from selfcond.conditions.bank import Bank, Capacity
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.model.sites import Site, find_sites, select_sites
from selfcond.model.steps import UNFORCED
from selfcond.vllm.admission import Report
from selfcond.vllm.hooks import Hook
from selfcond.vllm.ledger import TICKET
from selfcond.vllm.methods import Method, wrap
from selfcond.vllm.placing import Place, Placer, Unreachable, keeps_order
from selfcond.vllm.rows import Rows
from selfcond.vllm.served import served_skeleton
from selfcond.vllm.settings import Settings

LEAST_UNITS, WHOLE_MODELS = 1 << 20, 4  # the default room: so many conditions that force every unit
PROBE_TOKENS, PROBE_SITES = 129, 16


class Extension:
    """vLLM mixes this into its worker's class, and calls its methods by name on every rank."""

    model_runner: Any
    selfcond: "Forcing"

    def init_worker_extension(self) -> None:
        wrap(self.model_runner, "load_model", partial(_load_model, self))

    def selfcond_probe(self) -> None:
        self.selfcond.probe()

    def selfcond_report(self) -> Report:
        own = self.selfcond
        return Report(refused=own.refused, units=own.units, largest=torch.finfo(own.runner.dtype).max)


def _load_model(worker: Extension, load: Method, *args: Any, **kwargs: Any) -> None:
    load(*args, **kwargs)
    worker.selfcond = Forcing(worker.model_runner)  # before vLLM measures its memory and compiles


class Forcing:
    """No table ever moves, so compiled code and CUDA graphs see each new condition."""

    def __init__(self, runner: Any) -> None:
        self.runner, settings = runner, Settings.of(runner.vllm_config)
        skeleton = served_skeleton(runner.vllm_config)
        layout = find_sites(skeleton.model)
        self.refused = dict.fromkeys(layout.sites, "this server's SELFCOND_SITES leaves out")
        self.places: dict[Site, Place] = {}
        placer = Placer(runner.get_model(), skeleton, layout)
        for site in select_sites(list(layout.sites.values()), settings.sites):
            try:
                self.places[site] = placer.place(site)
                del self.refused[site.name]
            except Unreachable as why:
                self.refused[site.name] = str(why)
        self.units = settings.units or max(
            LEAST_UNITS, WHOLE_MODELS * sum(site.width for site in self.places)
        )
        self.bank = Bank(skeleton.model, runner.max_num_reqs, Capacity(self.units, None))
        self.rows = Rows(self.bank, runner.max_num_reqs)
        self.slots = torch.full((runner.max_num_tokens,), UNFORCED, dtype=torch.int32, device=runner.device)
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
        batch = prepare(step, *args, **kwargs)
        self.fill(step, batch)
        return batch

    def fill(self, step: Any, batch: Any) -> None:
        """All that the plugin does on the host for a step that runs as a CUDA graph."""
        if changes := getattr(step, "selfcond", None):  # vLLM's own warm-up steps have none
            self.rows.apply(changes)
        row_of = self.runner.req_states.req_id_to_index
        self.rows.seat(
            {
                row_of[new.req_id]: (new.sampling_params.extra_args or {}).get(TICKET)
                for new in step.scheduled_new_reqs
            }
        )
        counts = batch.num_computed_tokens_np, batch.num_scheduled_tokens, batch.num_tokens_after_padding
        slots = self.rows.slots(batch.idx_mapping_np, *counts)
        async_tensor_h2d(slots, out=self.slots[: len(slots)])

    @torch.inference_mode()
    def probe(self) -> None:
        """Refuse each site that could not be forced rightly, and then force some as a request would."""
        for tokens in (min(PROBE_TOKENS, len(self.slots)), 1):  # small batches may take other kernels
            self._refuse_idle(tokens)
        self._refuse_reordered()
        live = [site.name for site in self.places if site.name not in self.refused][-PROBE_SITES:]
        if not (live and self._changes_output(live)):
            raise SelfcondError(
                "selfcond's probe changed nothing, so conditions would not either; delete vLLM's compile "
                "cache, or try --enforce-eager or --model-impl transformers"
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
        verdicts: dict[str, bool] = {}  # a layer is loaded alike in every block
        for site, place in self.places.items():
            if (kind := re.sub(r"\.\d+\.", ".", site.name)) not in verdicts:
                verdicts[kind] = keeps_order(place, site, self.runner.dtype, self.slots.device)
            if not verdicts[kind]:
                self.refused[site.name] = "has its units in another order in vLLM's form of this model"

    def _changes_output(self, sites: list[str]) -> bool:
        count = len(sites)
        condition = Condition.from_entries(sites, [0] * count, [0] * count, [7] * count)
        outputs = []
        for slot in (self.bank.acquire(condition), UNFORCED):
            self.bank.upload()
            self.slots.fill_(slot)
            outputs.append(self.runner._dummy_run(1, uniform_decode=True)[1].clone())
        self.bank.release(condition)
        return not torch.equal(*outputs)
