"""What a caller hands an engine, and how it becomes samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample import Sample
from motley.data.sample_builder import SampleBuilder
from motley.data.text.history import Span
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly, check_takes_pairs
from motley.objectives import REFERENCE, Objective


@dataclass(frozen=True)
class Rollout:
    """A prompt, and the tokens that were sampled after it."""

    prompt: ArrayLike | Mapping[str, Any]  # token ids; or a row as in a data file, which may have media
    answer: ArrayLike  # token ids
    values: Mapping[str, ArrayLike] = field(default_factory=dict)  # for the objective: a number, or one for each token
    mask: ArrayLike | None = None  # false for tokens of the answer that are not the model's, such as a tool's


Pair = tuple[Rollout, Rollout]  # the chosen one, and the rejected one


class RolloutReader:
    def __init__(self, assembly: Assembly, builder: SampleBuilder) -> None:
        data = assembly.recipe.data
        self._assembly = assembly
        self._builder = builder
        self._schema = RowSchema(data.columns, data.prompt, data.ignore, as_prompts=True)
        self._media_root = Path(data.media_root or Path.cwd())

    def samples(self, rollouts: Sequence[Rollout | Pair], objective: Objective | None = None) -> list[Sample]:
        """With the values that the objective needs, and no others."""
        pairs = objective is not None and objective.pairs
        if pairs:
            check_takes_pairs(self._assembly)
        needed = list(objective.columns) if objective else []
        if objective and objective.needs_reference:
            needed.append(REFERENCE)
        samples = []
        for number, rollout in enumerate(rollouts):
            try:
                samples.append(self._pair(rollout, needed) if pairs else self._sample(rollout, needed))
            except BadSample as bad:
                raise MotleyError(f"samples, number {number}: {bad}") from None
        return samples

    def _pair(self, pair: Rollout | Pair, needed: Sequence[str]) -> Sample:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise BadSample("not a pair", "this objective takes two rollouts, as (chosen, rejected)")
        chosen, rejected = pair
        return self._sample(chosen, needed).paired_with(self._sample(rejected, needed))

    def _sample(self, rollout: Rollout | Pair, needed: Sequence[str]) -> Sample:
        if not isinstance(rollout, Rollout):
            raise BadSample("not a sample", f"expected a Rollout, got a {type(rollout).__name__}")
        if missing := [name for name in needed if name not in rollout.values]:
            raise BadSample("value missing", f"the objective needs `{missing[0]}` among its values")
        prompt = self._prompt(rollout.prompt)
        answer = self._token_ids("answer", rollout.answer)
        ids = prompt.ids + answer
        longest = self._assembly.llm.longest
        if longest and len(ids) > longest:
            raise BadSample("too long", f"it has {len(ids)} tokens, but the model takes {longest}")
        sample = replace(prompt, ids=ids, answers=_spans(rollout.mask, len(answer), start=len(prompt.ids)))
        try:
            return sample.with_values({name: rollout.values[name] for name in needed})
        except (TypeError, ValueError) as error:
            raise BadSample("not a number", f"its values must be numbers on the host: {error}") from None

    def _prompt(self, prompt: ArrayLike | Mapping[str, Any]) -> Sample:
        if not isinstance(prompt, Mapping):
            return Sample(self._token_ids("prompt", prompt), [], [])
        (conversation,) = read_row(dict(prompt), self._schema).conversations
        return self._builder.sample(conversation, self._media_root, prompt=True)

    def _token_ids(self, name: str, given: Any) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(ids, list | tuple) or not all(isinstance(token, int | np.integer) for token in ids):
            raise BadSample("not token ids", f"its {name} must be a flat list of integers")
        if not ids:
            raise BadSample("no tokens", f"its {name} is empty")
        vocabulary = self._builder.vocabulary
        for token in ids:
            if not 0 <= token < vocabulary:
                raise BadSample("unknown token", f"its {name} has token {token}, but the model has {vocabulary}")
        return list(map(int, ids))


def _spans(mask: ArrayLike | None, length: int, start: int) -> list[Span]:
    """The runs of an answer that its mask keeps. The answer begins at `start`."""
    kept = np.ones(length, dtype=bool) if mask is None else np.asarray(mask, dtype=bool)
    if kept.shape != (length,):
        raise BadSample("wrong mask", f"it has {kept.size} entries, but the answer has {counted(length, 'token')}")
    if not kept.any():
        raise BadSample("wrong mask", "it keeps no token")
    edges = (start + np.flatnonzero(np.diff(kept, prepend=False, append=False))).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
