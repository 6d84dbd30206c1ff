"""From a conversation to a sample: the headers of its media are read, and each gets the room that it takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from motley.data import limits
from motley.data.conversation import Conversation, Media
from motley.data.media.locations import MEDIA_ENDINGS, kind_by_name, locate, slice_checksum
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE, VIDEO
from motley.data.problems import BadSample, caught
from motley.data.sample import Item, Medium, Sample
from motley.data.text.chat import Chat, Tokens
from motley.data.text.expansion import Expansion
from motley.schedule.media_layout import MediaLayout, MediaSize, Patches, Piece


class EncoderInfo(NamedTuple):
    """All that data knows of an encoder."""

    kinds: tuple[str, ...]  # of the media that it takes
    layout: Callable[[MediaSize], MediaLayout]  # raises ValueError for a size that it cannot take
    rows: Callable[[Patches], int]  # the tokens that a piece takes
    settings: str = ""  # whatever these two depend on
    # In place of `layout`, if a medium's depends on the sample's other media. Such an encoder is its model's only one.
    joint_layouts: Callable[[tuple[MediaSize, ...]], Sequence[MediaLayout]] | None = None


class _LaidOut(NamedTuple):
    """One medium for all encoders of its kind. Its items have no positions yet."""

    segments: list[str | Item]
    replaces_markers: bool

    @property
    def items(self) -> list[Item]:
        return [segment for segment in self.segments if isinstance(segment, Item)]

    def expansion(self) -> Expansion:
        segments = [segment if isinstance(segment, str) else None for segment in self.segments]
        return Expansion(segments, self.replaces_markers)


@dataclass(frozen=True)
class SampleBuilder:
    chat: Chat
    encoders: tuple[EncoderInfo, ...]  # in the recipe's order
    vocabulary: int  # the model's count of embeddings
    downloads: Path | None = None  # where media from the web are kept, if they may be fetched

    @property
    def kinds(self) -> list[str]:
        """Of the media that the model takes."""
        return list(dict.fromkeys(kind for encoder in self.encoders for kind in encoder.kinds))

    def sample(self, conversation: Conversation, media_root: Path, prompt: bool = False) -> Sample:
        """With `prompt`, the sample ends where the assistant is to speak."""
        self.check_encoders(conversation)
        return self.from_tokens(self.chat.encode(conversation, prompt), media_root)

    def check_encoders(self, conversation: Conversation) -> None:
        """Refuses media without an encoder. This comes before tokenizing, since they have no token either."""
        for medium in conversation.media():
            if medium.kind in self.kinds:
                continue
            what = MODALITIES[medium.kind].description
            if self.chat.published or (medium.kind == VIDEO and IMAGE in self.kinds):
                raise BadSample("no encoder", f"it has {what}, but this model takes none")
            encoder = IMAGE if medium.kind == VIDEO else medium.kind
            raise BadSample("no encoder", f"it has {what}, but the recipe has no encoders.{encoder}")

    def from_tokens(self, tokens: Tokens, media_root: Path) -> Sample:
        sample = self._with_media(tokens, media_root) if tokens.media else _text_sample(tokens)
        highest_id = max(sample.ids, default=0)
        if highest_id >= self.vocabulary:
            detail = f"{self.chat.decode([highest_id])!r} is token {highest_id}, but the model has {self.vocabulary}"
            raise BadSample("token without an embedding", detail)
        return sample

    def kind_of(self, reference: str, media_root: Path) -> str:
        """The kind of a file that may be of any. Its name is believed if the model's encoders are all of one sort."""
        by_name = MEDIA_ENDINGS.get(reference.rpartition(".")[2].lower(), "")
        likeliest = by_name if by_name in MODALITIES else IMAGE
        if all(likeliest in encoder.kinds for encoder in self.encoders):
            return likeliest
        for kind in dict.fromkeys([likeliest, *MODALITIES]):
            with suppress(BadSample):
                MODALITIES[kind].header(locate(reference, media_root, self.downloads))
                return kind
        return likeliest

    def is_image(self, reference: str, media_root: Path) -> bool:
        """Whether something that is listed as a video is only a frame: by its name, or else by its content."""
        if by_name := kind_by_name(reference):
            return by_name == IMAGE
        location = locate(reference, media_root, self.downloads)
        return not isinstance(caught(MODALITIES[IMAGE].header, location), BadSample)

    def _with_media(self, tokens: Tokens, media_root: Path) -> Sample:
        """Each medium's one token becomes the markers and the runs of features that its layout has."""
        # A template may move a turn's images to its front, but keeps the order within each kind.
        queues: dict[str, list[Media]] = {kind: [] for kind in tokens.kinds}
        for medium in reversed(tokens.conversation.media()):
            queues[self.chat.shown_as(medium.kind)].append(medium)
        found = (self._find(queues[kind].pop(), media_root) for kind in tokens.kinds)
        is_joint = self.encoders[0].joint_layouts is not None
        laid_out = list(_within_limit(self._lay_out_jointly(list(found)) if is_joint else map(self._lay_out, found)))

        if any(len(medium.segments) > 1 for medium in laid_out):  # markers may join the text around them in one token
            tokens = self.chat.expanded(tokens, [medium.expansion() for medium in laid_out])
        positions = iter(tokens.media)  # one token for each item
        media, places = [], []
        for items in (medium.items for medium in laid_out):
            item_positions = list(islice(positions, len(items)))
            media.append(_widened(items, item_positions, tokens.ids))
            places.append((item_positions[0], item_positions[-1] + 1))
        return _text_sample(tokens).with_media(media, places)

    def _find(self, medium: Media, media_root: Path) -> Item:
        """What all of a medium's items have in common."""
        location = locate(medium.reference or "", media_root, self.downloads)
        header = MODALITIES[medium.kind].header(location, medium.offset, medium.duration)
        return Item(0, 0, 0, location=location, kind=medium.kind, checksum=slice_checksum(location), **header._asdict())

    def _lay_out(self, common: Item) -> _LaidOut:
        kind = common.kind
        segments: list[str | Item] = []
        replaces_markers = False
        for number, encoder in enumerate(self.encoders):
            if kind not in encoder.kinds:
                continue
            try:
                layout = encoder.layout(common.header.size(kind))
            except ValueError as error:
                raise BadSample(f"unsuitable {kind}", f"the model cannot take it: {error}", common.location) from None
            segments += _items_and_text(layout, encoder, common._replace(encoder=number))
            replaces_markers |= layout.replaces_markers
        if self.chat.shown_as(kind) != kind:
            segments = _as_images(segments, self.chat.between_images)
        return _LaidOut(segments, replaces_markers)

    def _lay_out_jointly(self, media: list[Item]) -> Iterator[_LaidOut]:
        (encoder,) = self.encoders
        assert encoder.joint_layouts is not None
        try:
            layouts = encoder.joint_layouts(tuple(common.header.size(common.kind) for common in media))
        except ValueError as error:
            raise BadSample("unsuitable media", f"the model cannot take them: {error}", media[0].location) from None
        for layout, common in zip(layouts, media, strict=True):
            yield _LaidOut(_items_and_text(layout, encoder, common), layout.replaces_markers)


def _within_limit(media: Iterable[_LaidOut]) -> Iterator[_LaidOut]:
    """Refuses a sample's videos as soon as they take too many tokens, and before those are written."""
    video_tokens = 0
    for medium in media:
        video_tokens += sum(item.rows for item in medium.items if item.kind == VIDEO)
        if video_tokens > limits.VIDEO_TOKENS:
            detail = f"its videos take over {limits.VIDEO_TOKENS:,} tokens"
            raise BadSample("video too long", f"{detail}; lower encoders.image.max_frames or max_tokens")
        yield medium


def _text_sample(tokens: Tokens) -> Sample:
    answers = [(max(start, 1), stop) for start, stop in tokens.answers if max(start, 1) < stop]  # none predicts token 0
    return Sample(tokens.ids, answers, [], plain=tokens.conversation.plain)


def _items_and_text(layout: MediaLayout, encoder: EncoderInfo, common: Item) -> list[str | Item]:
    segments: list[str | Item] = []
    pieces = 0
    for segment in layout.segments:
        if isinstance(segment, Piece):
            segments.append(common._replace(piece=pieces, rows=encoder.rows(segment.patches), **segment._asdict()))
            pieces += 1
        else:
            segments.append(segment)
    return segments


def _as_images(segments: list[str | Item], between: str) -> list[str | Item]:
    """A video's frames as they would stand if each were an image: in time order, each with all its encoders."""
    items = sorted((segment for segment in segments if isinstance(segment, Item)), key=lambda item: item.frames)
    separated: list[str | Item] = [items[0]]
    for earlier, item in pairwise(items):
        if between and item.frames != earlier.frames:
            separated.append(between)
        separated.append(item)
    return separated


def _widened(items: list[Item], positions: list[int], ids: list[int]) -> Medium:
    """The tokens from the first of these positions to the last, with room for each item's features at its own."""
    medium = Medium([], [])
    copied = positions[0]
    for item, position in zip(items, positions, strict=True):
        medium.ids.extend(ids[copied:position])
        medium.items.append(item._replace(position=len(medium.ids)))
        medium.ids.extend([0] * item.rows)
        copied = position + 1
    return medium
