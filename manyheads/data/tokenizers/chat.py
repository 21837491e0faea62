"""The chat templates that make one text of a conversation. A template comes with a model, so it is sandboxed."""

import json
from datetime import date
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from manyheads.data.corpora.conversations import Message
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.errors import UserError, first_line_of

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# For a model that has none of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if starts else '' }}{% for message in messages %}{{ message.role | capitalize }}: "
    "{{ message.content }}{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_TODAY = date(2024, 7, 26)  # Llama 3's own default. With the real date, a run would have other prompts each day


class _Generation(Extension):
    """The tag `generation`, by which a template marks the assistant's words for transformers. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def own_template(bundle: Bundle) -> str | None:
    """Return the tokenizer's chat template, from any of the places where transformers has kept one."""
    if TEMPLATE_FILES[0] in bundle.files:
        return bundle.files[TEMPLATE_FILES[0]].decode()
    template = (bundle.json(TEMPLATE_FILES[1]) or bundle.json("tokenizer_config.json")).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


class ChatTemplate:
    """A tokenizer's chat template, or the plain one if it has none."""

    def __init__(self, bundle: Bundle) -> None:
        self._source = own_template(bundle) or PLAIN_TEMPLATE
        specials = bundle.conventions.specials
        config = bundle.json("tokenizer_config.json")
        self._values: dict[str, Any] = {"starts": bool(bundle.conventions.before[0])}
        for role in ("bos", "eos", "pad", "unk"):
            token = config.get(f"{role}_token") or specials.get(role, "")
            self._values[f"{role}_token"] = token["content"] if isinstance(token, dict) else token

    def prompt_of(self, messages: list[Message]) -> str:
        """Return a conversation as the model reads it when it is to answer."""
        return self._rendered(messages, add_generation_prompt=True)

    def turn_of(self, answer: str) -> str:
        """Return all that the template puts after a prompt for this answer, to the end of the assistant's turn."""
        question = [{"role": "user", "content": "?"}]
        whole = self._rendered([*question, {"role": "assistant", "content": answer}], add_generation_prompt=False)
        prompt = self.prompt_of(question)
        # A reasoning model's prompt may open a thought that its finished turns lack.
        return whole.removeprefix(prompt) if whole.startswith(prompt) else whole[max(whole.rfind(answer), 0) :]

    def _rendered(self, messages: list[Message], **options: bool) -> str:
        try:
            return _compiled(self._source).render(messages=messages, **options, **self._values)
        except Exception as error:  # a template may raise whatever Python's operators do
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"the model's chat template fails on messages of {roles}: {first_line_of(error)}") from None


@cache
def _compiled(source: str) -> Template:
    """Return a template with the settings and the helpers that transformers gives it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    return sandbox.from_string(source, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
