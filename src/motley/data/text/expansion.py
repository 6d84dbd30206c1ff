"""Writing out each medium's markers in a rendered chat, as a processor does before it tokenizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from motley.data.text.history import Span
from motley.data.text.renderer import Rendered
from motley.schedule.media_layout import MediaTokens


class Expansion(NamedTuple):
    segments: list[str | None]  # text, and None for each run of features
    replaces_markers: bool  # see `MediaLayout`


class _Edit(NamedTuple):
    start: int  # in the text as it was
    stop: int
    text: str


def expand_media(rendered: Rendered, media: Mapping[str, MediaTokens], expansions: Sequence[Expansion]) -> Rendered:
    """`expansions` are in the order of the text's placeholders. What they write is never supervised."""
    edits = _edits(rendered.text, media, expansions)
    pieces = []
    copied = 0
    for edit in edits:
        pieces += [rendered.text[copied : edit.start], edit.text]
        copied = edit.stop
    pieces.append(rendered.text[copied:])

    def moved(position: int) -> int:
        return position + sum(len(edit.text) - (edit.stop - edit.start) for edit in edits if edit.stop <= position)

    answers = [(moved(start), moved(stop)) for span in rendered.answers for start, stop in _outside(span, edits)]
    boundary = None if rendered.boundary is None else moved(rendered.boundary)
    return replace(rendered, text="".join(pieces), answers=answers, boundary=boundary)


def _edits(text: str, media: Mapping[str, MediaTokens], expansions: Sequence[Expansion]) -> list[_Edit]:
    by_placeholder = {tokens.placeholder: tokens for tokens in media.values()}
    matches = re.finditer("|".join(map(re.escape, by_placeholder)), text)
    edits = []
    for match, expansion in zip(matches, expansions, strict=True):
        tokens = by_placeholder[match[0]]
        start, stop = match.span()
        has_markers = text.endswith(tokens.before, 0, start) and text.startswith(tokens.after, stop)
        if expansion.replaces_markers and has_markers:
            start -= len(tokens.before)
            stop += len(tokens.after)
        written = "".join(tokens.repeated if segment is None else segment for segment in expansion.segments)
        edits.append(_Edit(start, stop, written))
    return edits


def _outside(span: Span, edits: list[_Edit]) -> list[Span]:
    """The parts of a span that no edit touches."""
    start, stop = span
    parts = []
    for edit in edits:
        if start <= edit.start < stop:
            parts.append((start, edit.start))
            start = edit.stop
    parts.append((start, stop))
    return [(begin, end) for begin, end in parts if begin < end]
