"""Chat templates, brought to one form: they take content as text or as parts, and end every answer with a mark."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS

Message = dict[str, Any]

PLAIN = (
    "{%- for message in messages -%}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n' }}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt %}Assistant:{% endif -%}"
)

# Stands before the model's own template, and hands it the messages in the form that it takes.
ADAPTER = """\
{%- set motley = namespace(messages=[], parts=[], text='') -%}
{%- for message in messages -%}
  {%- set motley.parts = [{'type': 'text', 'text': message['content']}]
        if message['content'] is string else message['content'] | list -%}
  {%- if message['role'] == 'assistant' and @END@ -%}
    {%- set motley.parts = motley.parts[:-1] + [{'type': 'text', 'text': motley.parts[-1]['text'] + @END@}] -%}
  {%- endif -%}
  {%- set motley.text = '' -%}
  {%- for part in motley.parts -%}
    {%- set motley.text = motley.text + (part['text'] if part['type'] == 'text' else @IMAGE@) -%}
  {%- endfor -%}
  {%- set motley.messages = motley.messages + [dict(message, content=motley.@CONTENT@)] -%}
{%- endfor -%}
{%- set messages = motley.messages -%}
{{- @START@ -}}
"""
# Stands before that for a model that hears, since few templates know what to do with a clip.
HEARING = """\
{%- set heard = namespace(messages=[], parts=[]) -%}
{%- for message in messages -%}
  {%- set heard.parts = [] -%}
  {%- for part in ([{'type': 'text', 'text': message['content']}]
        if message['content'] is string else message['content']) -%}
    {%- set heard.parts = heard.parts + [{'type': 'text', 'text': @AUDIO@} if part['type'] == 'audio' else part] -%}
  {%- endfor -%}
  {%- set heard.messages = heard.messages + [dict(message, content=heard.parts)] -%}
{%- endfor -%}
{%- set messages = heard.messages -%}
"""
_ADAPTED = ADAPTER.partition("\n")[0]
_SEAM = "{%- set messages = motley.messages -%}\n"
_PROBE = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": "An answer."}]


def stored_template(folder: Path, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The processor's template if the folder has one, else the tokenizer's."""
    if (legacy := folder / "chat_template.json").exists():
        return json.loads(legacy.read_text(encoding="utf-8"))["chat_template"]
    template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template


def render(tokenizer: PreTrainedTokenizerBase, template: str, messages: list[Message], prompt: bool = False) -> str:
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=prompt)


class Renderer:
    """An adapted template, several times as fast as `render`: the adapter's work is done in Python if it is plain."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, placeholders: dict[str, str]) -> None:
        adapter, seam, own = template.partition(_SEAM)
        self.flattens, self.placeholders = bool(seam) and not takes_parts(template), placeholders
        if self.flattens:
            empty = [{"role": "assistant", "content": ""}]
            self.end = render(tokenizer, adapter + seam + "{{- messages[0]['content'] -}}", empty)
        self.tokenizer, self.template = tokenizer, own if self.flattens else template
        sandboxed = getattr(chat_template_utils, "_compile_jinja_template", None)  # private, so it may go
        self.compiled = sandboxed(self.template) if sandboxed else None
        self.names = {**getattr(self.compiled, "globals", {}), **tokenizer.special_tokens_map}
        self.names |= {"tools": None, "documents": None}

    def __call__(self, messages: list[Message], prompt: bool = False) -> str:
        if self.flattens:
            messages = [
                {"role": own["role"], "content": self.text_of(own) + self.end * (own["role"] == "assistant")}
                for own in messages
            ]
        if self.compiled is None:
            return render(self.tokenizer, self.template, messages, prompt)
        names = {**self.names, "messages": messages, "add_generation_prompt": prompt}
        return "".join(self.compiled.root_render_func(self.compiled.new_context(names, shared=True)))

    def text_of(self, message: Message) -> str:
        return "".join([own["text"] if "text" in own else self.placeholders[own["type"]] for own in message["content"]])


def end_marks(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The spellings of all special tokens, the longest first."""
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return sorted(added | set(tokenizer.all_special_tokens), key=lambda mark: (-len(mark), mark))


def start_mark(tokenizer: PreTrainedTokenizerBase) -> str:
    """What the tokenizer puts before a text."""
    return tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""


def adapt(template: str | None, tokenizer: PreTrainedTokenizerBase, image: str = PLACEHOLDERS[IMAGE]) -> str:
    if template is not None and _ADAPTED in template:
        return template

    def adapted(content: str, start: str = "", end: str = "") -> str:
        adapter = ADAPTER.replace("@CONTENT@", content)
        for name, text in (("@START@", start), ("@END@", end), ("@IMAGE@", image)):
            adapter = adapter.replace(name, json.dumps(text, ensure_ascii=False))
        return adapter + (template or PLAIN)

    try:
        content = "text" if "An answer." in render(tokenizer, adapted("text"), _PROBE) else "parts"
    except Exception:  # a template written for parts can fail on text in any way
        content = "parts"
    before, answer, after = render(tokenizer, adapted(content), _PROBE).partition("An answer.")
    if not answer:
        raise ValueError("it leaves the assistant's answer out")
    ended = any(mark in after for mark in end_marks(tokenizer))
    if not ended and tokenizer.eos_token is None:
        raise ValueError("it ends answers with no special token, and the tokenizer has no end token")

    # A tokenizer's template writes the start token itself. A processor's leaves that to the tokenizer.
    bos = start_mark(tokenizer)
    start = bos if (template is None or content == "parts") and not before.startswith(bos) else ""
    return adapted(content, start, "" if ended else tokenizer.eos_token)


def hearing(template: str, audio: str = PLACEHOLDERS[AUDIO]) -> str:
    """An adapted template that takes clips too."""
    adapter = HEARING.replace("@AUDIO@", json.dumps(audio, ensure_ascii=False))
    return template if template.startswith(adapter) else adapter + template


def takes_parts(template: str) -> bool:
    """Whether an adapted template lays out a turn's images itself."""
    return "content=motley.parts" in template
