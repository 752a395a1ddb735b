"""A chat template's own text around the turns, up to the place where it puts an answer."""

from datetime import date
from typing import Any

from datamodules.errors import UserError, first_line
from lit_modules.thoughts import ends_a_thought, opens_a_thought

SLOT = "\ue000"
"""Stands for a turn's text while the template is rendered."""
DAY = date(2025, 1, 1)
"""Some templates print the date, and a prompt must not change from one day to the next."""
DATE_CODES = "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"
# transformers hands a template only plain data, so its clock is shadowed by a macro.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_fields %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)


def _date_fields() -> list[tuple[str, str]]:
    values = {code: DAY.strftime(f"%{code}") for code in DATE_CODES}
    padded = [(f"%{code}", value) for code, value in values.items()]
    unpadded = [(f"%-{code}", value.lstrip("0 ") or "0") for code, value in values.items()]
    return [*padded, *unpadded, ("%%", "%")]


class ChatTemplate:
    def __init__(self, tokenizer: Any, processor: Any = None, after_generation_prompt: bool = False) -> None:
        """`after_generation_prompt` puts the answer there, even if the template itself would not."""
        self._tokenizer = tokenizer
        self._processor = processor
        opening = self._render(1)[-1]
        _, before_answer, self.closing = self._render(2)
        self.moves_answer = not after_generation_prompt and _is_elsewhere(opening, before_answer)
        """Whether the generation prompt stops short of a header, or leaves a thought open."""
        if self.moves_answer:
            opening = before_answer.rstrip(" ")
        gap = before_answer.removeprefix(opening)
        self.answer_prefix = gap if gap.isspace() else ""
        """White space that is tokenised with the answer."""

    def frames(self, turns: int) -> list[str]:
        """The text before, between and after so many turns, the last of which is the user's."""
        if not self.moves_answer:
            return self._render(turns)
        *frames, before_answer, _ = self._render(turns + 1)
        return [*frames, before_answer.rstrip(" ")]

    def _render(self, turns: int) -> list[str]:
        content = [{"type": "text", "text": SLOT}] if self._processor else SLOT
        cure = "Mend its chat_template.jinja, or pass another --model."
        try:
            source = self._tokenizer.get_chat_template(self._processor.chat_template if self._processor else None)
            text = self._tokenizer.apply_chat_template(
                [{"role": ("user", "assistant")[turn % 2], "content": content} for turn in range(turns)],
                chat_template=FIXED_CLOCK + source,
                tokenize=False,
                add_generation_prompt=turns % 2 == 1,
                enable_thinking=False,
                date_string=DAY.strftime("%d %b %Y"),
                date_fields=_date_fields(),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The model's chat template fails: {first_line(error)}\n{cure}") from error
        if text.count(SLOT) != turns:
            raise UserError(f"The model's chat template does not write each turn's text exactly once. {cure}")
        return text.split(SLOT)


def _is_elsewhere(opening: str, before_answer: str) -> bool:
    """Compares what follows a user's turn in a generation prompt and in a finished conversation."""
    if opening.split() == before_answer.split():
        return False
    if before_answer.startswith(opening) or opens_a_thought(opening):
        return True
    # Some templates switch thinking off with an empty thought that only the generation prompt shows.
    return opening.startswith(before_answer) and not ends_a_thought(opening)
