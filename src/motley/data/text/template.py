"""A model's chat template, with a preamble that fixes its switches and its date, and adapts messages to it.

The result is the one text that training, evaluation, generation and the export all render.
"""

import json
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, meta
from transformers import PreTrainedTokenizerBase

from motley import private_apis
from motley.data.media.modality import IMAGE
from motley.data.text.marks import Marks
from motley.schedule.media_layout import MediaTokens

Message = dict[str, Any]
# A template is a program, and one that is given a message in the wrong form can fail in any of these ways.
TEMPLATE_ERRORS = (TemplateError, ValueError, TypeError, LookupError, AttributeError)

PLAIN = (
    "{%- for message in messages -%}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n' }}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt %}Assistant:{% endif -%}"
)

# The adapter hands the model's own template each message's content in the form that it takes: as one text, or as parts.
# It is Jinja, and not Python, so that it travels with an export. Runs store it with their template.
ADAPTER_SIGN = "{%- set motley = namespace("  # by which a template is known to have it, in any version
ADAPTER = """\
{%- if @ALWAYS@ or messages | rejectattr('content', 'string') | list -%}
{%- set motley = namespace(messages=[], parts=[], text='') -%}
{%- for message in messages -%}
  {%- set motley.parts = [{'type': 'text', 'text': message['content']}]
        if message['content'] is string else (message['content'] or []) | list -%}
  {%- if message['role'] == 'assistant' and @END@ and motley.parts and not message['tool_calls'] -%}
    {%- set motley.parts = motley.parts[:-1] + [{'type': 'text', 'text': motley.parts[-1]['text'] + @END@}] -%}
  {%- endif -%}
  {%- set motley.text = '' -%}
  {%- for part in motley.parts -%}
    {%- set motley.text = motley.text + (part['text'] if part['type'] == 'text' else @IMAGE@) -%}
  {%- endfor -%}
  {%- set untouched = not motley.parts
        or (not @IMAGE@ and motley.parts | rejectattr('type', 'equalto', 'text') | list) -%}
  {%- set motley.messages = motley.messages + [message if untouched else dict(message, content=motley.@CONTENT@)] -%}
{%- endfor -%}
{%- set messages = motley.messages -%}
{%- endif -%}
{{- @START@ -}}
"""
# This stands before the adapter for each kind of media but images, since few templates know what to do with a clip.
AS_PLACEHOLDER = """\
{%- set heard = namespace(messages=[], parts=[]) -%}
{%- for message in messages -%}
  {%- set heard.parts = [] -%}
  {%- for part in ([] if message['content'] is string else message['content'] or []) -%}
    {%- set heard.parts = heard.parts + [{'type': 'text', 'text': @TEXT@} if part['type'] == @KIND@ else part] -%}
  {%- endfor -%}
  {%- set heard.messages = heard.messages + [dict(message, content=heard.parts) if heard.parts else message] -%}
{%- endfor -%}
{%- set messages = heard.messages -%}
"""
DEFAULT = "{{%- if {name} is not defined -%}}{{%- set {name} = {value} -%}}{{%- endif -%}}\n"
CLOCK = "{%- macro strftime_now(format) -%}"
_QUESTION = "A question?"
_ANSWER = "An answer."
_NEXT = "Another?"
_CHAT = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]


class Template:
    """A compiled template. It renders as `apply_chat_template` does, less that function's slow checks and copies."""

    def __init__(self, text: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.text = text
        self._compiled = private_apis.compile_chat_template(text)
        self._names = {**self._compiled.globals, **tokenizer.special_tokens_map, "documents": None}

    def __call__(self, messages: list[Message], prompt: bool = False, tools: list[Any] | None = None) -> str:
        names = {**self._names, "messages": messages, "add_generation_prompt": prompt, "tools": tools}
        return "".join(self._compiled.root_render_func(self._compiled.new_context(names, shared=True)))

    def attempt(self, messages: list[Message], prompt: bool = False, tools: list[Any] | None = None) -> str:
        """The rendered text, or an empty one if the template refuses."""
        try:
            return self(messages, prompt, tools)
        except TEMPLATE_ERRORS:
            return ""

    def variables(self) -> set[str]:
        """The variables that the template's caller can set."""
        return meta.find_undeclared_variables(self._compiled.environment.parse(self.text))

    @property
    def takes_parts(self) -> bool:
        """Whether the model's own template lays out a turn's images itself."""
        return "content=motley.parts" in self.text


def stored_template(folder: Path, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The processor's template if the folder has one, else the tokenizer's. One for tools serves rows with tools."""
    if (legacy := folder / "chat_template.json").exists():
        return json.loads(legacy.read_text(encoding="utf-8"))["chat_template"]
    template = tokenizer.chat_template
    if not isinstance(template, dict):
        return template
    if "default" in template and "tool_use" in template:
        return f"{{% if tools %}}{template['tool_use']}{{% else %}}{template['default']}{{% endif %}}"
    return template.get("default")


def adapted(
    template: str | None,
    tokenizer: PreTrainedTokenizerBase,
    marks: Marks,
    media: Mapping[str, MediaTokens],
    is_published: bool = False,
) -> str:
    """The template, made to take content as text or as parts, to write these media, and to end every answer.

    A published VLM's template gets the parts of those kinds that it lays out itself.
    """
    text = template or PLAIN
    if ADAPTER_SIGN not in text:
        is_left_to_template = IMAGE not in media or (is_published and _writes(text, tokenizer, IMAGE, media[IMAGE]))
        image = "" if is_left_to_template else media[IMAGE].spelled
        text = _with_adapter(template, tokenizer, marks, image, is_published)
    for kind, tokens in media.items():
        is_handled = kind == IMAGE or f"if part['type'] == {_literal(kind)} else part]" in text
        if not is_handled and not (is_published and _writes(text, tokenizer, kind, tokens)):
            text = _filled(AS_PLACEHOLDER, KIND=kind, TEXT=tokens.spelled) + text
    return text


def _writes(template: str, tokenizer: PreTrainedTokenizerBase, kind: str, tokens: MediaTokens) -> bool:
    """Whether a template turns a part of this kind into its placeholder."""
    message = {"role": "user", "content": [{"type": kind}, {"type": "text", "text": _QUESTION}]}
    return tokens.placeholder in Template(template, tokenizer).attempt([message], prompt=True)


def _with_adapter(
    template: str | None, tokenizer: PreTrainedTokenizerBase, marks: Marks, image: str, is_published: bool
) -> str:
    def candidate(content: str, start: str = "", end: str = "") -> Template:
        always = content == "parts" or bool(end)  # else chats that hold only texts pass untouched
        adapter = _filled(ADAPTER.replace("@CONTENT@", content), START=start, END=end, IMAGE=image, ALWAYS=always)
        return Template(adapter + (template or PLAIN), tokenizer)

    content = "text" if _ANSWER in candidate("text").attempt(_CHAT) else "parts"
    bare = candidate(content)
    before, answer, after = bare(_CHAT).partition(_ANSWER)
    if not answer:
        raise ValueError("it leaves the assistant's answer out")
    ends_answers = marks.ends.search(after) or opening_of_next_turn(bare, marks)
    if not ends_answers and not marks.eos:
        raise ValueError("it ends answers with no special token, and the tokenizer has no end token")
    # A tokenizer's template writes the start token itself. A processor's leaves that to the tokenizer.
    lacks_start = (template is None or content == "parts" or is_published) and not before.startswith(marks.start)
    start = marks.start if lacks_start else ""
    end = "" if ends_answers else marks.eos
    return candidate(content, start, end).text


def _filled(jinja: str, **values: Any) -> str:
    """Puts each value in place of its `@NAME@`."""
    return re.sub("@([A-Z]+)@", lambda name: _literal(values[name[1]]), jinja)


def opening_of_next_turn(template: Template, marks: Marks) -> str:
    """Where an answer has no end mark, as GLM's, the special token with which the user's next turn begins ends it."""
    rendered = template.attempt([*_CHAT, {"role": "user", "content": _NEXT}])
    between = rendered.partition(_ANSWER)[2].partition(_NEXT)[0]
    mark = marks.ends.search(between)
    return between[: mark.end()] if mark and not between[: mark.start()].strip() else ""


def with_defaults(template: str, defaults: Mapping[str, Any]) -> str:
    """The template, with these values for variables that its caller leaves unset."""
    for name, value in defaults.items():
        beginning = DEFAULT.format(name=name, value="\0").partition("\0")[0]
        others = (line for line in template.splitlines(keepends=True) if not line.startswith(beginning))
        template = DEFAULT.format(name=name, value=_literal(value)) + "".join(others)
    return template


def with_date(template: str, day: date) -> str:
    """The template, made to write this day wherever it would write today's date."""
    if "strftime_now" not in template or CLOCK in template:
        return template
    calls = re.findall(r"""strftime_now\(\s*(?:(["'])(.*?)\1\s*\))?""", template)
    if not all(quote for quote, _ in calls):
        raise ValueError("it asks for the time in a format that is no plain text, so its date cannot be fixed")
    dates = {form: day.strftime(form) for _, form in calls}
    return f"{CLOCK}{{{{- {_literal(dates)}[format] -}}}}{{%- endmacro -%}}\n{template}"


def _literal(value: Any) -> str:
    """A value as Jinja source. Jinja reads Python's spelling of all that JSON has."""
    return repr(value)
