"""Any other causal language model, run by transformers on padded batches."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedConfig, PreTrainedModel

from motley.errors import MotleyError
from motley.models.llm.heads import LogitsHead
from motley.models.llm.inputs import PackInputs, TokenCounts, with_features
from motley.models.llm.protocol import LanguageModel, StageOutput
from motley.models.llm.sampling import Sampler

MEDIA_WEIGHTS = re.compile(r"vision|visual|audio|image")
ALL_LAYERS = -1  # in place of a layer's number: the routers are not told apart, and their experts' tokens not counted


def layers_of(model: PreTrainedModel, depth: int) -> nn.ModuleList:
    """The language model's repeated layers, wherever it keeps them. A tower may have as many."""
    modules = (module for name, module in model.named_modules() if not MEDIA_WEIGHTS.search(name))
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == depth), nn.ModuleList())


def with_prompt_embeddings(model: PreTrainedModel, embedded: Tensor) -> AbstractContextManager[Any]:
    """In here, the model finds `embedded` [batch, tokens, width] where it looks up the ids of its prompts.

    That is how features enter. `inputs_embeds` would not do: some models scale only what they look up themselves, and
    some feed every layer from the ids.
    """
    passes = count()

    def replace(_module: nn.Module, _ids: Any, looked_up: Tensor) -> Tensor:
        length = embedded.shape[1]
        is_later_pass = next(passes) > 0
        if looked_up.shape[1] < length + is_later_pass:  # generation has gone on to single tokens
            return looked_up
        beams = len(looked_up) // len(embedded)
        return torch.cat([embedded.repeat_interleave(beams, dim=0), looked_up[:, length:]], dim=1)

    return model.get_input_embeddings().register_forward_hook(replace)


def learned_positions(config: PreTrainedConfig) -> int | None:
    """The size of the model's table of positions, if it has one. No sample can be longer."""
    positions = getattr(config, "max_position_embeddings", None) or 0  # some say -1 for no limit
    return positions if positions > 0 and not getattr(config, "rope_parameters", None) else None


class Fallback(LanguageModel):
    compilable = False

    def __init__(self, model: PreTrainedModel, depth: int, top_k: int = 0) -> None:
        """`top_k` is the number of experts that a token goes to, if the model has any."""
        super().__init__()
        self.model = model.eval()  # no dropout
        self.depth = depth
        self.top_k = top_k
        self.balance_factor = 0.0  # the coefficient of the auxiliary balance loss

    def blocks(self) -> list[nn.Module]:
        return list(layers_of(self.model, self.depth))

    def forward(self, inputs: Tensor, pack: PackInputs) -> StageOutput:
        """Without targets this is `_probe`, which has to come through here for FSDP to gather the weights."""
        targets = pack.targets
        if targets is None:
            return StageOutput(self._probe(inputs, pack), {})
        token_counts = pack.token_counts if self.balance_factor else None
        logits, router_logits = self._run(inputs, pack, targets.rows, with_routers=token_counts is not None)
        loss = targets.objective.loss(LogitsHead(targets, logits))
        if token_counts is None:
            return StageOutput(loss, {})
        balance_loss = self._balance_loss(router_logits, pack, token_counts)
        gradient_only = balance_loss - balance_loss.detach()  # its value is reported apart
        return StageOutput(loss + gradient_only, {ALL_LAYERS: balance_loss.detach()[None]})

    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        logits, _ = self._run(ids, pack, torch.arange(len(ids), device=ids.device))
        return logits

    @torch.no_grad()
    def generate(
        self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int], sampler: Sampler | None = None
    ) -> list[list[int]]:
        lengths = list(pack.documents.lengths)
        answers = []
        prompts = zip(ids.split(lengths), self._embedded(ids, pack).split(lengths), strict=True)
        for number, (prompt, embedded) in enumerate(prompts):
            arguments = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt[None])}
            with with_prompt_embeddings(self.model, embedded[None]):
                answers.append(self._continuation(arguments, limit, stop, sampler and sampler.of_prompt(number)))
        return answers

    def _continuation(
        self, arguments: dict[str, Any], limit: int, stop: Collection[int], sampler: Sampler | None
    ) -> list[int]:
        """Of one prompt."""
        length = arguments["input_ids"].shape[1]
        longest = learned_positions(self.model.config)
        room = limit if longest is None else min(limit, longest - length)
        greedy = GenerationConfig(max_new_tokens=max(room, 1), eos_token_id=list(stop), pad_token_id=min(stop))
        noise = [lambda _ids, logits: sampler.with_noise(logits)] if sampler else []
        tokens = self.model.generate(**arguments, generation_config=greedy, logits_processor=LogitsProcessorList(noise))
        return [token for token in tokens[0, length:].tolist() if token not in stop]

    def _embedded(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return with_features(self.model.get_input_embeddings()(ids), pack.features)

    def _run(
        self, ids: Tensor, pack: PackInputs, rows: Tensor, with_routers: bool = False
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The logits of these rows of the pack, and if asked for, each router's for the whole padded batch.

        The model's own head runs, with whatever scaling it has, but on the wanted rows only.
        """
        document = torch.bucketize(rows, pack.documents.starts[1:], right=True)
        position = pack.positions[rows]
        body_outputs: list[Any] = []  # not every head passes the routers' logits on

        def keep_output(_body: nn.Module, _inputs: Any, output: Any) -> None:
            body_outputs.append(output)

        def select_rows(_head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            return (inputs[0][document, position][None],)

        options = {"output_router_logits": with_routers} if self.top_k else {}
        with (
            self.model.get_decoder().register_forward_hook(keep_output),
            self.model.get_output_embeddings().register_forward_pre_hook(select_rows),
        ):
            logits = self._call_model(ids, pack, options)[0]
        if not with_routers or not body_outputs:
            return logits, ()
        return logits, getattr(body_outputs[-1], "router_logits", None) or ()

    def _call_model(self, ids: Tensor, pack: PackInputs, options: dict[str, Any]) -> Tensor:
        """The logits that the model returns for the pack as a batch."""

        def padded(packed: Tensor) -> Tensor:
            """On the right, where a causal model never sees it."""
            return pad_sequence(list(packed.split(list(pack.documents.lengths))), batch_first=True)

        with with_prompt_embeddings(self.model, padded(self._embedded(ids, pack))):
            return self.model(input_ids=padded(ids), use_cache=False, **options).logits

    def _balance_loss(self, router_logits: Sequence[Tensor], pack: PackInputs, token_counts: TokenCounts) -> Tensor:
        """As `Router` works it out, for each sample apart. As in transformers' own, scores are the logits' softmax."""
        starts = pack.documents.starts
        lengths = starts.diff()
        is_inside = torch.arange(max(pack.documents.lengths), device=starts.device) < lengths[:, None]
        is_sample = starts[1:] <= token_counts.in_pack  # and not the filler
        is_token = (is_inside & is_sample[:, None])[:, :, None]
        total = torch.zeros((), device=starts.device)
        for layer in router_logits:
            logits = layer.float().reshape(*is_token.shape[:2], -1)  # [documents, tokens, experts]
            chosen = torch.zeros_like(logits).scatter(2, logits.topk(self.top_k).indices, 1.0)
            counts = (chosen * is_token).sum(dim=1)
            mean_probabilities = (logits.softmax(dim=2) * is_token).sum(dim=1) / lengths[:, None]
            total = total + (counts * mean_probabilities).sum() * logits.shape[2] / self.top_k
        return total * self.balance_factor / token_counts.in_step

    def _probe(self, ids: Tensor, pack: PackInputs) -> Tensor:
        """[2, tokens, vocabulary]: the logits as they are trained on, and the stock model's for each document alone."""
        trained_on = self._probed_logits(ids, pack)
        documents = ids.split(list(pack.documents.lengths))
        alone = [self.model(input_ids=document[None], use_cache=False).logits[0] for document in documents]
        return torch.stack([trained_on, torch.cat(alone)]).float()

    def _probed_logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        every_row = torch.arange(len(ids), device=ids.device)
        logits, router_logits = self._run(ids, pack, every_row, with_routers=self.balance_factor > 0)
        if self.balance_factor and not router_logits:
            raise MotleyError(
                f"llm.balance_loss: {type(self.model).__name__} does not give its routers' logits, so its experts "
                "cannot be kept in balance; set it to 0"
            )
        return logits
