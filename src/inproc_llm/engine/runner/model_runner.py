"""Runs a scheduled step as a list of recorded stages, with one result.

    prepare -> forward | logits -> penalties and masks -> sample -> logprobs -> verify | draft

The step is launched in two parts, so that the host can compute masks while the forward pass runs.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import LLMError
from ..limits import CacheGroup, CacheLimits, StepLimits
from ..lora.layout import adaptable_layers
from ..memory import is_out_of_memory, when_dropped
from ..models.base import Model, Network
from ..models.placement import without_callers_modes
from ..ops import select_host_io
from ..ops.replay import Stage
from ..scheduler.images import ImageRows
from ..scheduler.output import NewPages, ScheduledSeq, SchedulerOutput
from ..types import Adapter, ImageRules
from .image_inputs import ImageInputs
from .input_buffers import InputBuffers
from .inspection import Inspected, Inspection, Inspector
from .kv_cache import target_parts
from .lora_store import LoraStore
from .mapped_cache import MappedKVCache, new_kv_cache
from .recordings import Recordings
from .sampler import Sampler, Steering, all_variants
from .saved_states import StateCopier
from .speculator import Speculator, SpeculatorContext
from .step_output import MAX_RECORDED_LOGPROBS, OutputBuffers, StepOutput, unpack_logprobs

_PADDING = SchedulerOutput(array("i"), [], 0, 0, [])


@dataclass
class InFlightStep:
    """A step that has been launched, and may still be running."""

    scheduled: SchedulerOutput
    inspections: Sequence[Inspection]
    started: float
    attempts_before: int
    stages: list[tuple[Stage, int]] = field(default_factory=list)
    """Those that are held back, to be replayed in one call with the sampling."""
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    inspected: list[Inspected] = field(default_factory=list)
    wide_logprobs: tuple[int, memoryview, memoryview] | None = None
    read: Callable[[], StepOutput] | None = None
    is_atypical: bool = False
    """It also made a recording or copied an adapter, so its time says nothing about other steps."""


class _Variant(NamedTuple):
    """What a forward stage takes beside text and the base's weights. Others do not pay for it."""

    adapters: bool = False
    images: bool = False


class ModelRunner:
    """Owns the device's side of the engine. On a GPU, a second step may be launched behind one."""

    @without_callers_modes()
    def __init__(
        self,
        model: Model,
        limits: StepLimits,
        cache_limits: CacheLimits,
        graphs: str | None,
        speculator: Speculator | None = None,
        image_rules: ImageRules | None = None,
    ) -> None:
        ops = model.ops
        self.model = model
        self.models: list[Network] = [model, *([speculator.model] if speculator else ())]
        self._limits = limits
        self.host_io = host_io = select_host_io(ops.device)
        self.recordings = Recordings(self.models, graphs, captures=host_io.overlaps)
        self.replayers = self.recordings.replayers
        parts = target_parts(model.cache_specs, cache_limits)
        parts += speculator.model.cache_specs if speculator else ()
        most: dict[CacheGroup, int] = {
            "slot": limits.max_num_seqs,
            "window": cache_limits.window_pages.ceiling,
            "page": cache_limits.pages.ceiling,
            "saved": cache_limits.saved_states or 0,
        }
        self.cache = new_kv_cache(parts, most, self.recordings.lose, host_io.wait)
        self._states = None
        if cache_limits.saved_states:
            self._states = StateCopier(ops, host_io, self.cache, limits.max_num_seqs)
        self._inputs = inputs = InputBuffers(limits, ops, host_io, bool(cache_limits.window))
        self._outputs = OutputBuffers(
            limits, speculator.max_draft_tokens if speculator else 0, host_io
        )
        shape = (limits.max_num_batched_tokens, model.hidden_size)
        new_states = partial(torch.zeros, shape, dtype=ops.activation_dtype, device=ops.device)
        self._hidden = new_states()
        aux = {layer: new_states() for layer in (speculator.aux_layers if speculator else ())}
        # A method would make a reference cycle through the stage, and keep the weights alive.
        self._run_forward = partial(_forward, model, inputs, self.cache.tensors, self._hidden, aux)
        self._forward = Stage(self._run_forward, limits.max_num_batched_tokens)
        self.loras = LoraStore(adaptable_layers(model.weights), host_io, self._forward.max_rows)
        self._images = ImageInputs(image_rules, model, host_io, shape[0]) if image_rules else None
        self._variants = {_Variant(): self._forward}
        self.sampler = Sampler(model, limits, host_io, self._hidden, inputs, self._outputs)
        self._inspector = Inspector(model, limits, host_io)
        context = SpeculatorContext(
            limits, inputs, self._outputs, self.cache.tensors, aux, model.vocab_size
        )
        self._speculator = speculator.build(context) if speculator else None
        if host_io.overlaps:
            self._warm_up()
        self.prepare()
        # The weights were written on this thread's stream, and will be read on another.
        host_io.wait()
        # Memory that is freed under a running step could be given to someone else.
        when_dropped(self, host_io.wait)

    def prepare(self) -> None:
        """Make the recordings that do not wait for their first need. Nothing may be in flight."""
        stays_in_place = isinstance(self.cache, MappedKVCache)
        if self.recordings.all_ahead:
            self.sampler.reserve_token_state()
            if not stays_in_place:
                self.cache.grow_fully()  # Or else the first request would move it, and void them.
            record, variants = self.recordings.record_all, list(all_variants())
        elif self.recordings.enabled and stays_in_place:
            # Steps of decodes and drafts have at most this many rows. Penalties would need the
            # token state, which is large.
            record = partial(self.recordings.record_common, most_rows=self._limits.max_num_logits)
            variants = [variant for variant in all_variants() if not variant.penalties]
        else:
            return
        own = [self._forward, *map(self.sampler.stage, variants), *self._state_stages]
        self._upload_padding()
        with torch.no_grad():
            record([own, self._speculator.all] if self._speculator else [own])
            if self.recordings.all_ahead and self.host_io.overlaps:
                self.reserve_images()  # No graph may be made at the first image.
        if self.host_io.overlaps:
            torch.cuda.empty_cache()  # Each capture followed an ordinary run, with its own memory.

    def resize_loras(self, adapters: Collection[Adapter], num_slots: int) -> None:
        """Between steps, replace the slots with empty ones that fit each of `adapters`, if any."""
        self.host_io.wait()
        self._drop_variants(lambda variant: variant.adapters)
        self.loras.release()
        if not adapters:
            if self.host_io.overlaps:
                torch.cuda.empty_cache()
            return
        self.loras.allocate(adapters, num_slots)
        self._add_variants()

    @without_callers_modes()
    def reserve_images(self) -> None:
        """Between steps, make what a step with images needs, unless it is there."""
        if self._images is None or self._images.is_allocated:
            return
        try:
            self.host_io.attach()
            self.host_io.wait()
            self._images.allocate()
            self._add_variants()
        except (MemoryError, RuntimeError) as error:
            self._release_images()
            advice = " Free some memory, or lower max_batch_tokens." * is_out_of_memory(error)
            raise LLMError(f"The device cannot take images: {error!r}.{advice}") from None

    def release_memory(self) -> None:
        """Free the KV cache, adapters, token state and recordings. Nothing may be in flight."""
        self.resize_loras((), 0)
        self._release_images()
        self.recordings.clear()
        self.sampler.release()
        self.cache.release()

    def launch_forward(
        self, scheduled: SchedulerOutput, inspections: Sequence[Inspection] = ()
    ) -> InFlightStep:
        step = InFlightStep(scheduled, inspections, time.monotonic(), self._attempts())
        self._inputs.upload(scheduled)
        if self._speculator is not None:
            self._speculator.before_forward(self.replayers[1], scheduled)
        saves = []
        if (states := self._states) and (scheduled.restores or scheduled.saves):
            states.upload(scheduled)
            step.stages += [(states.restore, 1)] if scheduled.restores else []
            saves = [(states.save, 1)] if scheduled.saves else []
        if scheduled.adapters:
            step.is_atypical = self.loras.fill(scheduled.adapters)
            self.loras.upload(scheduled.adapters)
        if scheduled.images is not None:
            assert self._images is not None
            self._images.upload(scheduled.images)
        variant = _Variant(bool(scheduled.adapters), scheduled.images is not None)
        forward = self._variants[variant]
        layers = {n % (self.model.layer_count + 1) for one in inspections for n in one.layers}
        if layers:  # A recording keeps no layer's output.
            step.hidden_states = dict.fromkeys(layers, self._hidden)
            self._replay(step)
            self._forward_of(variant)(scheduled.num_tokens, step.hidden_states)
        else:
            step.stages.append((forward, self.replayers[0].padded(forward, scheduled.num_tokens)))
        step.stages += saves
        # On the CPU nothing runs beside the host, and each replay has to wait for the GIL again.
        if self.host_io.overlaps:
            self._replay(step)
        return step

    def launch_sampling(self, step: InFlightStep, steering: Steering | None = None) -> None:
        scheduled, rows = step.scheduled, step.scheduled.num_logits
        variant, num_logprobs = self.sampler.choose(scheduled, steering is not None)
        hook = steering.run_processors if steering else None
        is_wide = num_logprobs > MAX_RECORDED_LOGPROBS
        if variant.edits:
            self.sampler.upload(scheduled, steering)
        if rows and hook is None and not is_wide:
            stage = self.sampler.stage(variant)
            step.stages.append((stage, self.replayers[0].padded(stage, rows)))
        self._replay(step)
        if is_wide:
            ids = self._outputs.token_ids.new_empty(rows, num_logprobs + 1)
            wide = ids, torch.empty_like(ids, dtype=torch.float32)
            self.sampler.run_unrecorded(variant, rows, hook, wide)
            copy_out = self.host_io.copy_out
            step.wide_logprobs = num_logprobs + 1, copy_out(wide[0]), copy_out(wide[1])
        elif hook is not None:
            self.sampler.run_unrecorded(variant, rows, hook, None)
        if step.inspections:
            step.inspected = self._inspector.inspect(
                step.inspections, self._hidden, step.hidden_states
            )
            step.hidden_states = {}
        if self._speculator is not None:
            self._speculator.after_sampling(self.replayers[1], scheduled)
        has_logprobs = variant.logprobs and not is_wide
        step.read = self._outputs.download(
            rows, has_logprobs, scheduled.speculated_slots, scheduled.num_passes
        )
        step.is_atypical |= self._attempts() > step.attempts_before

    def collect(self, step: InFlightStep) -> StepOutput:
        """Wait for a step's results."""
        assert step.read is not None
        output = step.read()
        if step.wide_logprobs is not None:
            output.logprobs = unpack_logprobs(*step.wide_logprobs)
        return output

    def prefill_speculator(self, pages: NewPages, prompt: Sequence[int], start: int) -> None:
        """Run a prompt from `start` on the speculator alone, whose KV a transfer does not bring."""
        most = self._limits.max_num_batched_tokens
        for first in range(start, len(prompt), most) if self._speculator else ():
            assert self._speculator is not None
            token_ids = prompt[first : first + most]
            chunk = ScheduledSeq(pages.slot, first, len(token_ids), 0, token_ids)
            step = SchedulerOutput(array("i"), [chunk], len(token_ids), 0, [pages])
            self._inputs.upload(step)
            self._speculator.before_forward(self.replayers[1], step)

    @property
    def _state_stages(self) -> Sequence[Stage]:
        return (self._states.restore, self._states.save) if self._states else ()

    def _forward_of(self, variant: _Variant) -> Callable[..., None]:
        run = partial(self._run_forward, images=self._images if variant.images else None)
        return self.loras.with_adapters(run) if variant.adapters else run

    def _add_variants(self) -> None:
        """Make a forward stage for each mixture of the adapters and images that have memory."""
        images = self._images if self._images and self._images.is_allocated else None
        mixtures = product((False, self.loras.num_slots > 0), (False, images is not None))
        for variant in sorted(set(map(_Variant._make, mixtures)) - self._variants.keys()):
            stage = Stage(self._forward_of(variant), self._forward.max_rows)
            self._variants[variant] = stage
            if self.host_io.overlaps:
                self._upload_padding()
                if variant.adapters:
                    self.loras.upload(())
                if images is not None:
                    images.upload(ImageRows(0))
                stage.run(1)  # As in `_warm_up`.
                self.recordings.record_late(stage)

    def _drop_variants(self, is_dropped: Callable[[_Variant], bool]) -> None:
        for variant in list(filter(is_dropped, self._variants)):
            self.recordings.forget(self._variants.pop(variant))

    def _release_images(self) -> None:
        self._drop_variants(lambda variant: variant.images)
        if self._images is not None:
            self._images.release()

    def _replay(self, step: InFlightStep) -> None:
        stages, step.stages = step.stages, []
        if stages:
            self.replayers[0].run(stages)

    def _attempts(self) -> int:
        return sum(replayer.attempts for replayer in self.replayers)

    def _upload_padding(self) -> None:
        self._inputs.upload(_PADDING)
        self.sampler.upload(_PADDING, None)
        if self._states is not None:
            self._states.upload(_PADDING)

    def _warm_up(self) -> None:
        """Run a row of padding, so that kernels are compiled and checked before any request."""
        self._upload_padding()
        self._run_forward(1)
        self.sampler.warm_up()
        self._inspector.inspect([Inspection(range(1), (), [0], 1)], self._hidden, {})
        for stage in (*self._state_stages, *(self._speculator.all if self._speculator else ())):
            stage.run(1)


def _forward(
    model: Model,
    inputs: InputBuffers,
    cache: Sequence[Tensor],
    hidden: Tensor,
    aux_buffers: Mapping[int, Tensor],
    rows: int,
    hidden_states: dict[int, Tensor] | None = None,
    images: ImageInputs | None = None,
) -> None:
    """The first stage. Outside a recording, it also fills in the layers of `hidden_states`."""
    ops = model.ops
    layers = {} if hidden_states is None else hidden_states
    layers.update(aux_buffers)
    batch = inputs.with_window(ops, inputs.prepare(ops, rows, model.vocab_size))
    if images is not None:
        batch = replace(batch, images=images.batch(rows))
    ops.copy(hidden[:rows], model.forward(batch, cache[: len(model.cache_specs)], layers))
    for layer, buffer in aux_buffers.items():
        ops.copy(buffer[:rows], layers[layer])
