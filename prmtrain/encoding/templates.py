"""The templates that `prm.template` can name, and those of other trainers.

A template with chat turns is derived once from the tokenizer's chat template, by rendering a conversation of
placeholders, and is stored as plain text in `prm.json`. So at scoring time no chat template can rewrite an earlier turn
or insert another date.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from os.path import commonprefix
from typing import TYPE_CHECKING

from prmtrain.config.recipe import TemplateName
from prmtrain.config.spec import Template
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_BABELSCAPE = Template(
    prefix="Problem: {problem}\nSteps:\n", step="Step {n}: {step}\n", marker="ки", separator="\n", read_at="first"
)
_QWEN_SYSTEM = r"Please reason step by step, and put your final answer within \boxed{}."
_QWEN_MARKER = "<extra_0>"
OUR_INSTRUCTION = (
    'You will get a solution one step at a time. Answer each step with one word: "{correct}" if it holds, '
    '"{wrong}" if it does not.'
)
FOVER_INSTRUCTION = OUR_INSTRUCTION.format(correct="correct", wrong="incorrect")  # in the rows that `convert` writes
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def named_template(name: TemplateName, tokenizer: PreTrainedTokenizerBase, *, correct: str, wrong: str) -> Template:
    """Return the template of this name for a tokenizer. `correct` and `wrong` are the words of a label-token head."""
    if name == "plain":
        return _plain(tokenizer)
    if name == "babelscape":
        return _BABELSCAPE
    if name == "qwen":
        return _from_chat_template(tokenizer, lambda: _qwen(tokenizer))
    return dialogue(tokenizer, fover_opening(OUR_INSTRUCTION.format(correct=correct, wrong=wrong)), correct)


def as_in_trl(tokenizer: PreTrainedTokenizerBase, separator: str) -> Template:
    """Return the template of TRL's PRMTrainer. It starts with the BOS token, whether or not the tokenizer adds one."""
    automatic = PieceTokenizer(tokenizer).bos_ids() == [tokenizer.bos_token_id]
    prefix = ("" if automatic else tokenizer.bos_token or "") + "{problem}"
    return Template(prefix=prefix, marker=separator, add_bos=automatic, tokenise_apart=True)


def fover_opening(instruction: str) -> str:
    """Return the text before the first step in FoVer's format. Its last heading is misspelt there too."""
    return f"** Problem **\n{{problem}}\n\n** Task **\n{instruction}\n\n** Sotluion **\n"


def dialogue(tokenizer: PreTrainedTokenizerBase, opening: str, correct: str) -> Template:
    """Return a template in which each step is a user's turn, answered with the word `correct`.

    `opening` comes before the first step, in the same turn.
    """
    return _from_chat_template(tokenizer, lambda: _dialogue(tokenizer, opening, correct))


def _from_chat_template(tokenizer: PreTrainedTokenizerBase, build: Callable[[], Template]) -> Template:
    """Return the template that `build` makes, stripping white space and adding BOS as the chat template would."""
    if not tokenizer.chat_template:
        logger.info("The tokenizer has no chat template, so the template uses ChatML turns.")
    try:
        template, strips = build(), " {step} " not in _chat(tokenizer, [("user", " {step} ")])
    except ValueError as error:
        raise InputError(
            f"the template cannot be built from this tokenizer's chat template ({first_line(error)}). "
            "Write the template out under prm.template."
        ) from error
    return template.model_copy(update={"add_bos": not tokenizer.chat_template, "strip": strips})


def _plain(tokenizer: PreTrainedTokenizerBase) -> Template:
    """Return the plain template, with another marker if the tokenizer drops line breaks."""
    template, stand_in = Template(), tokenizer.sep_token or tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.encode(template.marker, add_special_tokens=False) or not stand_in:
        return template
    logger.info("The tokenizer drops line breaks, so the plain template ends each step with %s.", stand_in)
    return Template(marker=str(stand_in))


def _qwen(tokenizer: PreTrainedTokenizerBase) -> Template:
    """Return the template of Qwen's PRMs: a system prompt, the problem, and all steps in one assistant's turn."""
    solution = ("assistant", "{step}")
    try:
        text = _chat(tokenizer, [("system", _QWEN_SYSTEM), ("user", "{problem}"), solution])
    except InputError:  # the model has no system role
        text = _chat(tokenizer, [("user", _QWEN_SYSTEM + "\n\n{problem}"), solution])
    return Template(prefix=text[: text.index("{step}")], marker=_QWEN_MARKER)


def _dialogue(tokenizer: PreTrainedTokenizerBase, opening: str, correct: str) -> Template:
    """Cut a rendered conversation into a template whose marker is the header of the assistant's turn.

    Every earlier verdict reads `correct`, in training too, because the true verdicts would give later labels away.
    """
    first = ("user", opening + "{step}")
    _, header = _chat(tokenizer, [first], prompt=True).split("{step}")
    prefix, between, _ = _chat(tokenizer, [first, ("assistant", correct), ("user", "{step}")]).split("{step}")
    # A reasoning model's prompt may go on to open a thinking block, which earlier turns lack.
    marker = commonprefix([header, between])  # noqa: RUF071 - characters are what is compared
    return Template(prefix=prefix, marker=marker, separator=between[len(marker) :])


def chat_text(
    tokenizer: PreTrainedTokenizerBase, turns: list[tuple[str, str]], *, prompt: bool = False, own: str | None = None
) -> str:
    """Return (role, text) turns as rendered by the tokenizer's chat template, or by the Jinja template `own`.

    `prompt` adds the header of the assistant's next turn. transformers renders the template in Jinja's sandbox.
    """
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=own, add_generation_prompt=prompt, tokenize=False)
    except Exception as error:  # a template can raise whatever its expressions do
        raise InputError(f"the tokenizer's chat template fails: {first_line(error)}") from error
    return str(text)


def _chat(tokenizer: PreTrainedTokenizerBase, turns: list[tuple[str, str]], *, prompt: bool = False) -> str:
    """Like `chat_text`, but in ChatML if the tokenizer has no chat template."""
    return chat_text(tokenizer, turns, prompt=prompt, own=None if tokenizer.chat_template else _CHATML)
