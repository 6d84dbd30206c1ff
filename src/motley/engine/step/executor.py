"""Walks a rank's actions. It has no notion of a role: a rank simply has the modules and actions that it was given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from motley.engine.input.collate import StepInputs
from motley.engine.input.feed import Feed
from motley.engine.input.items import HostItems
from motley.engine.model.part import Part
from motley.engine.step.encoding import Encoding
from motley.engine.step.pipeline_stage import PipelineStage
from motley.errors import MotleyError
from motley.models.llm.inputs import Features
from motley.parallel.feature_exchange import FeatureExchange
from motley.schedule import actions


@dataclass
class Executor:
    parts: list[Part]
    stages: dict[int, PipelineStage]
    encodings: dict[str, Encoding]
    exchanges: dict[str, FeatureExchange]
    device: torch.device
    note: Callable[[actions.Action], None] = lambda action: None  # is told of each action as it begins

    def run(self, step: StepInputs, feed: Feed | None = None) -> Tensor:
        """Leaves finished gradients in the weights; returns this rank's share of the loss. Prefetch reads `feed`."""
        loss = torch.zeros((), dtype=torch.float64, device=self.device)
        with torch.set_grad_enabled(bool(step.learners)):
            for action in step.actions:
                self.note(action)
                with record_function(type(action).__name__):
                    pack_loss = self._perform(action, step, feed)
                    if pack_loss is not None:
                        loss += pack_loss
        for stage in self.stages.values():
            stage.close_step()
        for exchange in self.exchanges.values():
            exchange.close_step()
        for part in self.parts:
            part.release()
        return loss

    def logged(self) -> dict[int, dict[str, Tensor]]:
        """By microbatch, what the objective logged in the latest step. Each share of it is on one rank only."""
        return {microbatch: logged for stage in self.stages.values() for microbatch, logged in stage.logged.items()}

    def metrics(self, step: StepInputs) -> Tensor:
        """This rank's share of each of the objective's metrics, for the step that has just run."""
        names = step.objective.metrics
        shares = torch.zeros(len(names), dtype=torch.float64, device=self.device)
        for logged in self.logged().values() if names else ():
            if missing := [name for name in names if name not in logged or logged[name].dim()]:
                raise MotleyError(
                    f"objective: `{missing[0]}` is among its metrics, so its loss must log one share of it"
                )
            shares += torch.stack([logged[name] for name in names])
        return shares

    def forget(self, step: StepInputs) -> None:
        """Drops what was prefetched for a step that has been planned again."""
        for name, encoding in self.encodings.items():
            if encoding.prefetcher:
                encoding.prefetcher.forget(step.items[name].values())

    def _perform(self, action: actions.Action, step: StepInputs, feed: Feed | None) -> Tensor | None:
        match action:
            case actions.Encode(name, wave):
                self.encodings[name].encode(wave, step.items[name][wave])
            case actions.Project(name, wave):
                self.encodings[name].project(wave, step.items[name][wave], step.routes[name][wave].sent)
            case actions.Prefetch(name, wave):
                self.encodings[name].prefetch(self._upcoming(name, wave, step, feed))
            case actions.Exchange(name, wave):
                rows = self.encodings[name].outgoing(wave) if name in self.encodings else None
                self.exchanges[name].send(wave, rows, step.routes[name][wave], keep_earlier=name in step.learners)
            case actions.Forward(stage, microbatch):
                features = tuple(self._features(microbatch, step)) if stage == 0 else ()
                return self.stages[stage].forward(microbatch, step, features)
            case actions.Backward(stage, microbatch):
                self.stages[stage].backward(microbatch, last=microbatch == len(step.packs) - 1)
            case actions.Transfer():
                for local_stage in self.stages.values():
                    local_stage.transfer(action, step.packs)
            case actions.Return(name, wave):
                self.exchanges[name].send_back(wave, step.routes[name][wave])
            case actions.EncoderBackward(name, wave):
                last = wave == max(step.items[name])
                self.encodings[name].backward(wave, self.exchanges[name].gradient(wave), last)
            case actions.Finish(module):
                for part in self.parts:
                    if part.spec.module == module:
                        part.finish_gradients()
        return None

    def _features(self, microbatch: int, step: StepInputs) -> Iterator[Features]:
        wave = microbatch // step.wave_size
        for name, routes in step.routes.items():
            if wave in routes:
                yield self.exchanges[name].features(wave, microbatch, routes[wave], learns=name in step.learners)

    def _upcoming(self, name: str, wave: int, step: StepInputs, feed: Feed | None) -> Iterator[HostItems]:
        """An encoder's waves after this one. Every rank of the encoder sees the same ones."""
        prefetcher = self.encodings[name].prefetcher
        if feed is not None and prefetcher is not None:
            yield from (items for later, items in step.items[name].items() if later > wave)
            for future in feed.ahead(prefetcher.depth):
                yield from future.items[name].values()
