"""Messages, their parts, tool calls and references to media, however a row spells them."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motley.data.conversation import AUDIO, IMAGE, PLAIN, Call, Media, Part, Turn, with_turn_media
from motley.data.media.locations import data_uri, looks_like_media
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.keys import Keys, is_empty, is_harmless
from motley.errors import either, excerpt

CALL = "call"  # the role of a message that is only a tool call
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), CALL),
    "pretrain": PLAIN,
}
SPEAKERS = {name: role for name, role in ROLES.items() if role in ("user", "assistant", "system")}
TEXT, THOUGHT, VIDEO = "text", "thought", "video"
PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "think"), THOUGHT),
    **dict.fromkeys(("image", "image_url", "input_image"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
MEDIA_KEYS = {
    IMAGE: ("images", "image", "image_url", "image_path"),
    AUDIO: ("audios", "audio", "audio_url", "audio_path", "audio_filepath"),
}
PAYLOADS = (
    "bytes", "image_url", "audio_url", "input_audio", "image", "audio", "url", "path", "image_path", "audio_path",
    "value", "content", "src",
)  # fmt: skip
# Each trainer's way to say whether a turn is learnt, with the value that means yes.
MASK_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
QUESTION_KEYS = ("user", "human", "input", "query", "question", "prompt")  # of a pair of turns in one object
ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "response", "answer")
_TAGGED_MEDIA = re.compile(r"<(img|audio)>([^<>]+)</\1>")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and str(Keys(value).take(*ROLE_KEYS)).strip().lower() in ROLES


class MessageReader:
    """Reads the messages of one row, and collects the keys in them that it leaves unread."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self.ignored = ignored
        self.unread: set[str] = set()
        self.asks_to_learn_a_question = False

    def turns(self, messages: Sequence[Any]) -> list[Turn]:
        """Messages that are only calls join the answer before them, and each other."""
        turns: list[Turn] = []
        for turn in (turn for message in messages for turn in self._turns_of(message)):
            if turn.role != CALL:
                turns.append(turn)
            elif turns and turns[-1].role == "assistant":
                before = turns.pop()
                calls, thought = before.calls + turn.calls, before.thought + turn.thought
                turns.append(
                    replace(before, calls=calls, thought=thought, supervised=before.supervised and turn.supervised)
                )
            else:
                turns.append(replace(turn, role="assistant"))
        return turns

    def _turns_of(self, message: Any) -> list[Turn]:
        match message:  # nearly all are as plain as the first case
            case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)} if (
                len(message) == 2 and role in SPEAKERS and "</" not in text
            ):
                return [Turn(SPEAKERS[role], (cells.text_of(text),), SPEAKERS[role] == "assistant")]
            case [question, answer] if not is_message(question):
                return self._pair(question, answer)
            case dict():
                keys = Keys(message, self.ignored)
                is_pair = not keys.first(*ROLE_KEYS) and keys.first(*QUESTION_KEYS, *ANSWER_KEYS)
                turns = self._pair_in_object(keys) if is_pair else [self._turn(keys)]
                self._close(keys)
                return turns
        raise BadSample("not a message", f"expected an object with `role` and `content`, got {excerpt(message)}")

    def _pair(self, question: Any, answer: Any) -> list[Turn]:
        messages = {"role": "user", "content": question}, {"role": "assistant", "content": answer}
        return [turn for message in messages for turn in self._turns_of(message)]

    def _pair_in_object(self, keys: Keys) -> list[Turn]:
        system = [Turn("system", (cells.text_of(text),))] if (text := keys.take("system")) is not None else []
        return system + self._pair(keys.take(*QUESTION_KEYS), keys.take(*ANSWER_KEYS))

    def _close(self, keys: Keys) -> None:
        self.unread.update(
            name for name, value in keys.unread.items() if not is_harmless(name) or _is_medium(name, value)
        )

    def _turn(self, keys: Keys) -> Turn:
        written = keys.take(*ROLE_KEYS)
        if not (role := ROLES.get(str(written).strip().lower(), "")):
            raise BadSample("unknown role", f"{excerpt(written)} is not {either(ROLES)}")
        speaks = role in ("assistant", CALL, PLAIN)
        learnt = self._is_learnt(keys, speaks)
        if role == CALL:
            return replace(self._call_message(keys.take(*CONTENT_KEYS)), supervised=learnt)

        parts, thought = self._content(keys, role)
        turn = Turn(role, parts, learnt, thought)
        if role == "tool":
            turn = replace(
                turn, call_id=_optional_text(keys.take("tool_call_id")), tool_name=_optional_text(keys.take("name"))
            )
        if role == "assistant":
            thought = thought or cells.text_of(keys.take(*THOUGHT_KEYS) or "")
            turn = replace(turn, thought=thought, calls=self._calls(keys.take("tool_calls", "function_call")))
        if own_media := self._named_media(keys):
            turn = with_turn_media(turn, own_media)
        if role == "assistant" and any(isinstance(part, Media) for part in turn.parts):
            raise BadSample("unsupported message", "an answer holds an image or a clip")
        return turn

    def _is_learnt(self, keys: Keys, speaks: bool) -> bool:
        """Only what the model says is ever learnt, and that unless any mask says no."""
        votes = [
            cells.switch_of(keys.take(name), name) == yes for name, yes in MASK_KEYS.items() if name in keys.values
        ]
        self.asks_to_learn_a_question |= not speaks and any(votes)
        return speaks and all(votes)

    def _content(self, keys: Keys, role: str) -> tuple[tuple[Part, ...], str]:
        """A turn's parts, and the thought among them."""
        kind = str(keys.values.get("type", "")).strip().lower()
        if kind in (IMAGE, AUDIO, VIDEO):  # the message is its own one part
            return (self._medium(keys, str(keys.take("type")).strip().lower()),), ""
        if kind in (TEXT, "message"):
            keys.take("type")
        content = keys.take(*CONTENT_KEYS)
        if content is None:
            return ("",), ""
        if role == "tool" and not _is_parts(content):
            return (cells.json_or_text(content),), ""
        parts, thoughts = list[Part](), list[str]()
        for entry in content if isinstance(content, list) else [content]:
            kind, part = (
                self._part(entry) if isinstance(entry, dict) else (TEXT, "" if entry is None else cells.text_of(entry))
            )
            if kind == THOUGHT and role == "assistant":
                thoughts.append(str(part))
            elif kind == THOUGHT:
                raise BadSample("unsupported message", f"a turn of the {role} holds a thought")
            else:
                parts += _with_tagged_media(part) if isinstance(part, str) and role == "user" else [part]
        return tuple(parts), "".join(thoughts)

    def _part(self, part: dict[str, Any]) -> tuple[str, Part]:
        keys = Keys(part, self.ignored)
        written = str(keys.take("type") or keys.first(*PART_TYPES, VIDEO) or TEXT).strip().lower()
        kind = PART_TYPES.get(written, written)
        value: Part
        if kind in (TEXT, THOUGHT):
            value = cells.text_of(
                _or_empty(keys.take(written, *CONTENT_KEYS, *(THOUGHT_KEYS if kind == THOUGHT else ())))
            )
        else:
            value = self._medium(keys, kind)
        self._close(keys)
        return kind, value

    def _medium(self, keys: Keys, kind: str) -> Media:
        if kind not in (IMAGE, AUDIO):
            raise BadSample("unsupported media", f"a part of type {excerpt(kind)}; text, images and audio are read")
        medium = Media(self._reference_in(keys), kind)
        if kind == AUDIO and "offset" in keys.values:
            offset, duration = (cells.seconds_of(keys.take(name), name) for name in ("offset", "duration"))
            return replace(medium, offset=offset or 0.0, duration=duration or None)
        return medium

    def _named_media(self, keys: Keys) -> list[Media]:
        if keys.first("video", "videos"):
            raise BadSample("unsupported media", "it has a video; images and audio are read")
        named = ((kind, keys.take(*names)) for kind, names in MEDIA_KEYS.items() if keys.unread.keys() & set(names))
        return [Media(reference, kind) for kind, value in named for reference in self.references(value)]

    def references(self, value: Any) -> list[str]:
        """Of one medium, or of a list."""
        value = cells.decoded(value) if isinstance(value, str) else value
        entries = (entry for entry in (value if isinstance(value, list) else [value]) if not is_empty(entry))
        return [reference for reference in map(self.reference, entries) if reference and reference.strip()]

    def reference(self, entry: Any) -> str | None:
        """None for an entry that holds nothing."""
        if isinstance(entry, str) and not cells.SURROGATE.search(entry):
            return entry
        if not isinstance(entry, dict):
            raise BadSample("not a media reference", f"expected a path, got {excerpt(entry)}")
        keys = Keys(entry, self.ignored)
        keys.take("type")
        reference = self._reference_in(keys)
        if reference is None and any(not is_harmless(name) for name in keys.unread):
            raise BadSample("not a media reference", f"expected `path`, `url` or `bytes`; it has {list(entry)}")
        self._close(keys)
        return reference

    def _reference_in(self, keys: Keys) -> str | None:
        if isinstance(keys.values.get("data"), str):
            encoded = keys.take("data")
            reference = encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        elif "array" in keys.values:
            reference = _as_wav(keys.take("array"), keys.take("sampling_rate"))
        elif (payload := keys.take(*PAYLOADS)) is not None:
            reference = self.reference(payload)
        else:
            return None
        for origin in ("path", "url"):  # where embedded bytes once came from
            keys.take(origin)
        return reference

    def _call_message(self, content: Any) -> Turn:
        """ShareGPT and ms-swift write a call as JSON, in a message of its own."""
        thought = ""
        if isinstance(content, str) and (before := _THOUGHT_BEFORE_CALL.match(content)):
            thought, content = cells.text_of(before[1].strip()), content[before.end() :]
        if not (calls := self._calls(content)):
            raise BadSample("not a tool call", "the message is empty")
        return Turn(CALL, ("",), thought=thought, calls=calls)

    def _calls(self, value: Any) -> tuple[Call, ...]:
        value = cells.decoded_object(value)
        entries = value if isinstance(value, list) else [value]
        return tuple(self._call(cells.decoded_object(entry)) for entry in entries if not is_empty(entry))

    def _call(self, entry: Any) -> Call:
        if not isinstance(entry, dict):
            raise BadSample("not a tool call", f"expected an object with `name` and `arguments`, got {excerpt(entry)}")
        outer = Keys(entry, self.ignored)
        outer.take("type")
        function = cells.decoded_object(outer.take("function"))
        inner = Keys(function, self.ignored) if isinstance(function, dict) else outer
        name, written = inner.take("name"), inner.take("arguments", "parameters", "args")
        arguments = {} if written is None else cells.decoded_object(written)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise BadSample(
                "not a tool call", f"expected a `name`, and `arguments` as an object, got {excerpt(entry, 80)}"
            )
        call = Call(cells.text_of(name), arguments, _optional_text(outer.take("id", "call_id")))
        self._close(outer)
        self._close(inner)
        return call


def tools_of(value: Any) -> tuple[dict[str, Any], ...]:
    """In OpenAI's form, which templates expect. Some data sets give the functions bare, or as JSON in a text."""
    value = cells.decoded_object(value)
    tools = [cells.decoded_object(entry) for entry in (value if isinstance(value, list) else [value])]
    for tool in tools:
        if not isinstance(tool, dict) or not tool.keys() & {"function", "name"}:
            raise BadSample("not a tool", f"expected a function's schema under `tools`, got {excerpt(tool)}")
    return tuple(tool if "function" in tool else _wrapped(tool) for tool in tools)


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def reference_of(entry: Any) -> str | None:
    """Of a medium that is given outside any row."""
    return MessageReader().reference(entry)


def _is_medium(name: str, value: Any) -> bool:
    """A harmless name such as `path` or `url` may still be where a turn keeps its medium."""
    return name.rpartition("_")[2] in ("path", "url", "file", "filename", "name", "bytes") and looks_like_media(value)


def _is_parts(content: Any) -> bool:
    entries = content if isinstance(content, list) else ()
    return bool(entries) and all(isinstance(entry, dict) and str(entry.get("type")) in PART_TYPES for entry in entries)


def _with_tagged_media(text: str) -> Iterator[Part]:
    """Qwen-VL and Qwen-Audio name media in the text, as `<img>cat.jpg</img>`."""
    done = 0
    for tag in _TAGGED_MEDIA.finditer(text):
        if looks_like_media(tag[2]) or "://" in tag[2]:
            yield from filter(None, [text[done : tag.start()]])
            yield Media(tag[2], IMAGE if tag[1] == "img" else AUDIO)
            done = tag.end()
    if done < len(text) or not done:
        yield text[done:]


def _or_empty(value: Any) -> Any:
    return "" if value is None else value


def _optional_text(value: Any) -> str | None:
    return None if value is None else cells.text_of(value)


def _as_wav(samples: Any, rate: Any) -> str:
    import soundfile

    try:
        wave = np.asarray(samples, dtype=np.float32)
        wave = wave.T if wave.ndim == 2 and len(wave) < wave.shape[1] else wave  # channels may come first
        soundfile.write(file := io.BytesIO(), wave, int(rate), "FLOAT", format="WAV")
    except (TypeError, ValueError, OverflowError, IndexError, soundfile.SoundFileError):
        raise BadSample("unreadable audio", "`array` must hold numbers, with a `sampling_rate` beside it") from None
    return data_uri(file.getvalue())
