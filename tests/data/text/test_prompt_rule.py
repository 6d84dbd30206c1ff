"""The last answer stands behind exactly the prompt of `apply_chat_template`, for every model template in trl."""

import json
import re
from functools import cache

import pytest
from jinja2 import TemplateError

from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.text.chat import Chat
from tests import tiny
from tests.data.text.templates import TRL_TEMPLATES

NAMES_BY_TEXT = {
    file.read_text(encoding="utf-8"): file.stem for file in sorted(TRL_TEMPLATES.glob("*.jinja"), reverse=True)
}
TEMPLATES = {name: text for text, name in NAMES_BY_TEXT.items()}  # the models' own, and trl's versions for training
NEVER_REFUSED = re.compile("qwen|llama|gemma|mistral|nemotron|deepseek|gptoss")
# trl has no tokenizers, so a template's special tokens are told by their looks.
SPECIAL = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|<SPECIAL_\d+>"
)

SYSTEM, QUESTION, FOLLOW_UP, RESULT = "Be brief today.", "Which bird sings?", "And which one runs?", "Rain at noon"
ANSWER, EARLIER_ANSWER = "The small one.", "A blue thrush."
THOUGHT, EARLIER_THOUGHT = "Let me count them.", "Let me listen."
TOOL, PLACE = "get_sky", "Lisbon"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "Tells the weather", "parameters": PARAMETERS}}]
CALL = {"id": "abcdef123", "type": "function", "function": {"name": TOOL, "arguments": {"city": PLACE}}}


def say(role, content, **others):
    return {"role": role, "content": content, **others}


ASKING = say("user", QUESTION)
CALLING = say("assistant", "", tool_calls=[CALL])
TOOL_RESULT = say("tool", RESULT, tool_call_id=CALL["id"], name=TOOL)
CASES = {  # the messages, and what the last answer must hold
    "plain": ([ASKING, say("assistant", ANSWER)], [ANSWER]),
    "system": ([say("system", SYSTEM), ASKING, say("assistant", ANSWER)], [ANSWER]),
    "turns": ([ASKING, say("assistant", EARLIER_ANSWER), say("user", FOLLOW_UP), say("assistant", ANSWER)], [ANSWER]),
    "reasoning": ([ASKING, say("assistant", ANSWER, reasoning_content=THOUGHT)], [THOUGHT, ANSWER]),
    "reasoning in tags": ([ASKING, say("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")], [THOUGHT, ANSWER]),
    "reasoning in turns": (
        [
            ASKING,
            say("assistant", EARLIER_ANSWER, reasoning_content=EARLIER_THOUGHT),
            say("user", FOLLOW_UP),
            say("assistant", ANSWER, reasoning_content=THOUGHT),
        ],
        [THOUGHT, ANSWER],
    ),
    "call": ([ASKING, CALLING], [TOOL, PLACE]),
    "call and result": ([ASKING, CALLING, TOOL_RESULT, say("assistant", ANSWER)], [ANSWER]),
}


def with_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_thinking_key(message):
    return {"thinking" if key == "reasoning_content" else key: value for key, value in message.items()}


def with_json_arguments(message):
    call = CALL | {"function": {"name": TOOL, "arguments": json.dumps(CALL["function"]["arguments"])}}
    return message | {"tool_calls": [call]} if "tool_calls" in message else message


def without_empty_content(message):
    """As `apply_chat_template` hands on a content of None, though not yet in transformers 5.17."""
    return {key: value for key, value in message.items() if key != "content" or value}


def with_both(message):
    return without_empty_content(with_json_arguments(message))


def stock_renderings(tokenizer, messages, **options):
    """What transformers makes of the messages, in each form that a server may hand them to a template."""
    for form in (dict, with_parts, with_thinking_key, with_json_arguments, without_empty_content, with_both):
        try:
            text = tokenizer.apply_chat_template(list(map(form, messages)), tokenize=False, **options)
        except (TemplateError, TypeError, AttributeError):
            continue
        if QUESTION in text and "'type': 'text'" not in text:
            yield text


@cache
def bare_tokenizer():
    return tiny.tokenizer(specials=("<unk>", "<s>", "</s>"), bos_token="<s>")


def chat_for(name, folder):
    tokenizer = type(bare_tokenizer())(
        tokenizer_object=bare_tokenizer().backend_tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(TEMPLATES[name]))), special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained(folder)
    return Chat(folder, name), tokenizer


def check_case(chat, tokenizer, case):
    """Returns `passes`, or `cannot render` or `refused` with the cause."""
    messages, wanted = CASES[case]
    options = {"tools": TOOLS} if "call" in case else {}
    [conversation] = read_row({"messages": messages, **options}, RowSchema()).conversations
    if chat.open_switch:
        options[chat.open_switch] = "reasoning" in case
        chat = chat.with_thinking("reasoning" in case)
    wholes = list(stock_renderings(tokenizer, messages, **options))
    try:
        tokens = chat.encode(conversation)
    except BadSample as bad:
        needed = [*wanted, *(text for text in (SYSTEM, RESULT, PLACE) if text in str(messages))]
        can_render = any(all(text in whole for text in needed) for whole in wholes)
        return f"{'refused' if can_render else 'cannot render'}: {bad}"

    start, stop = tokens.answers[-1]
    prompt, answer = chat.decode(tokens.ids[:start]), chat.decode(tokens.ids[start:stop])
    stock_prompts = stock_renderings(tokenizer, messages[:-1], add_generation_prompt=True, **options)
    # The end token is added to earlier answers that a template ends with no special token.
    assert {prompt, prompt.replace(f"{EARLIER_ANSWER}</s>", EARLIER_ANSWER)} & set(stock_prompts)
    assert tokens.ids[:start] == tokenizer.encode(prompt, add_special_tokens=False)
    assert all(message["content"] in prompt for message in messages[:-1])
    assert re.search(".*".join(map(re.escape, wanted)), answer, re.DOTALL)
    assert tokens.ids[stop - 1] in tokenizer.added_tokens_decoder
    for opener, closer in (("<think>", "</think>"), ("<|channel>", "<channel|>")):
        last_turn = (prompt + answer).rpartition(messages[-2]["content"])[2]
        assert re.fullmatch(f"({opener})?({closer})?".replace("|", r"\|"), tags_in(last_turn, opener, closer))
        assert opener not in last_turn or closer in last_turn

    continuing = [whole[len(prompt) :] for whole in wholes if whole.startswith(prompt)]
    continuing = [rest for rest in continuing if all(text in rest for text in wanted)]
    if continuing and "tags" not in case:  # the template itself says what the model must write
        assert any(is_written_as(answer, rest, prompt, tokenizer) for rest in continuing), (answer, continuing)

    learnt = "".join(chat.decode(tokens.ids[start:stop]) for start, stop in tokens.answers)
    assert not any(text in learnt for text in (SYSTEM, QUESTION, FOLLOW_UP, RESULT, "Tells the weather"))
    for text in (EARLIER_ANSWER, EARLIER_THOUGHT, PLACE):
        assert (text in learnt) == (text in prompt + answer)
    return "passes"


def tags_in(text, *tags):
    return "".join(re.findall("|".join(map(re.escape, tags)), text))


def is_written_as(answer, rest, prompt, tokenizer):
    """Whether they differ only in what follows the end mark, or in an end mark that the template lacks."""
    if rest.startswith(answer):
        after = rest.removeprefix(answer)
        is_next_prompt = prompt.endswith(after)  # which one of Llama's templates writes unasked
        return is_next_prompt or not SPECIAL.sub("", after).replace(tokenizer.eos_token, "").strip()
    added = answer.removeprefix(rest.rstrip()).strip()
    return added in tokenizer.get_added_vocab()


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_answer_is_supervised_behind_the_templates_own_prompt(name, tmp_path, record_property):
    chat, tokenizer = chat_for(name, tmp_path)
    outcomes = {case: check_case(chat, tokenizer, case) for case in CASES}
    record_property("outcomes", outcomes)
    assert outcomes["plain"] == "passes"
    for outcome in set(outcomes.values()) - {"passes"}:
        assert f"the template of {name} " in outcome
        assert outcome.startswith("cannot render") or not NEVER_REFUSED.search(name), outcomes
