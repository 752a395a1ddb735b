"""Prompts and answers as token ids, the same in training and in evaluation."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache, partial
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from datamodules.errors import UserError
from datamodules.prompts import Prompt, cut
from lit_modules.engine.grammar import trie_of
from lit_modules.engine.tree import Tokens

SLOT = "\ue000"
"""Stands for a turn's text while the chat template is rendered."""
ANCHOR = "\n"
"""Precedes an answer while it is tokenised, so that SentencePiece adds no space of its own."""
BLANK_LINE = "\n\n"
# Some templates print the date, and a prompt must not change from one day to the next.
TEMPLATE_DAY = date(2025, 1, 1)
LONGEST_TOKEN = 32


class Encoded(NamedTuple):
    text: str
    tokens: Tokens
    was_cut: bool


def text_tokenizer(tokenizer: Any) -> Tokenizer:
    """A copy that never pads or truncates, and that reads a special token's name as plain text."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = True
    return copy


def token_ends(tokenizer: Tokenizer, budget: int, text: str) -> list[int]:
    """Where the tokens of `text` end, without reading much more of it than `budget` tokens."""
    most = (budget + 1) * LONGEST_TOKEN
    ends = [end for _, end in tokenizer.encode(text[:most], add_special_tokens=False).offsets]
    return ends + [len(text)] * (len(text) > most)


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, end_tokens: Sequence[int] = ()) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._tokenizer = text_tokenizer(tokenizer)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._special_name = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self.is_chat = bool(tokenizer.chat_template)
        self._frames = cache(self._frame)
        self.pieces = cache(self.answers)
        self.trie = cache(lambda pieces, first: trie_of(pieces, self.pieces(pieces, first)))
        self._breaks_line = cache(lambda token: "\n" in self._tokenizer.decode([token]))

        self._anchor = self._ids([ANCHOR])[0]
        self._start: Tokens = []
        self.lead, self.end = " ", tokenizer.eos_token_id
        if self.is_chat:
            asked, answered = self._render(1), self._render(2).split(SLOT)
            opening = asked.split(SLOT)[1]
            gap = answered[1].removeprefix(opening)
            self.lead = gap if gap.isspace() else ""
            closing = self._ids([answered[2]], literal=False)[0]
            self.end = next((token for token in closing if token in self._special), self.end)
        else:
            self._start = [token for token in tokenizer.encode("a")[:1] if token in self._special]
        if self.end is None:
            raise UserError("The model's tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        self.ends = {self.end, tokenizer.eos_token_id, *end_tokens} - {None}
        line_breaks = [] if self.is_chat else [self._ids([f"a{text}"])[0][-1] for text in ("\n", BLANK_LINE)]
        self.closers = sorted({*self.ends, *line_breaks})
        """Tokens that show an option to be complete."""

    def _ids(self, texts: list[str], literal: bool = True) -> list[Tokens]:
        self._tokenizer.encode_special_tokens = literal
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        self._tokenizer.encode_special_tokens = True
        return [encoding.ids for encoding in encodings]

    def _render(self, turns: int) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": ("user", "assistant")[turn % 2], "content": SLOT} for turn in range(turns)],
            tokenize=False,
            add_generation_prompt=turns % 2 == 1,
            enable_thinking=False,
            date_string=TEMPLATE_DAY.strftime("%d %b %Y"),
            strftime_now=TEMPLATE_DAY.strftime,
        )

    def _frame(self, turns: int) -> list[str]:
        """The template's own text, before, between and after the turns."""
        return self._render(turns).split(SLOT) if self.is_chat else ["", ""]

    def _whole(self, prompts: Sequence[Prompt]) -> list[tuple[str, Tokens]]:
        turns = [
            [turn["content"] for turn in prompt.messages()] if self.is_chat else [prompt.plain_text()]
            for prompt in prompts
        ]
        spans = [
            [text for pair in zip(self._frames(len(own)), [*own, ""], strict=True) for text in pair] for own in turns
        ]
        texts = ["".join(own) for own in spans]
        rows = self._ids(texts, literal=not self.is_chat)
        for number, own in enumerate(turns):
            if self.is_chat and any(map(self._special_name.search, own)):
                rows[number] = self._with_literal_turns(spans[number])
        start = "".join(self._special[token] for token in self._start)
        return [(start + text, self._start + row) for text, row in zip(texts, rows, strict=True)]

    def _with_literal_turns(self, spans: list[str]) -> Tokens:
        """Only the template, whose spans come first and then every other time, may give special tokens."""
        tokens: Tokens = []
        text = ""
        for number, span in enumerate(spans):
            place = 0
            for match in self._special_name.finditer(span) if number % 2 == 0 else ():
                tokens += self._ids([text + span[place : match.start()]])[0]
                tokens += self._ids([match[0]], literal=False)[0]
                text, place = "", match.end()
            text += span[place:]
        return tokens + self._ids([text])[0]

    def prompts(self, prompts: Sequence[Prompt], limits: Sequence[int], text_tokens: int | None) -> list[Encoded]:
        """Cut product text until each prompt leaves room for an answer of its limit."""
        budgets = dict.fromkeys(range(len(prompts)), min(text_tokens or self.max_length, self.max_length))
        result = {}
        ends = cache(partial(token_ends, self._tokenizer, self.max_length))
        while budgets:
            short = {n: prompts[n].shortened(partial(cut, budget=budgets[n], token_ends=ends)) for n in budgets}
            for (number, prompt), (text, tokens) in zip(short.items(), self._whole(list(short.values())), strict=True):
                excess = len(tokens) + limits[number] - self.max_length
                if excess <= 0:
                    result[number] = Encoded(text, tokens, prompt != prompts[number])
                    del budgets[number]
                elif budgets[number] == 0:
                    raise UserError(
                        f"Even without product text, a prompt takes {len(tokens)} tokens and its answer up to "
                        f"{limits[number]}, but the length limit is {self.max_length}. "
                        "Raise max_length, or lower shots or max_new_tokens."
                    )
                else:
                    sizes = [
                        sum(len(ends(part.text)) for part in parts if part.may_cut)
                        for parts in (*prompt.questions, *prompt.answers)
                    ]
                    step = max(1, excess // max(1, sum(size > 0 for size in sizes)))
                    budgets[number] = max(0, min(budgets[number], max(sizes)) - step)
        return [result[number] for number in range(len(prompts))]

    def answers(self, texts: Sequence[str], first: bool = True) -> list[Tokens]:
        """The tokens of texts that open an answer, or else go on with one. No end token is added."""
        texts = [(self.lead if first else "") + text for text in texts]
        size = len(self._anchor)
        return [
            row[size:] if row[:size] == self._anchor else self._ids([text])[0]
            for text, row in zip(texts, self._ids([ANCHOR + text for text in texts]), strict=True)
        ]

    def is_over(self, tokens: Tokens) -> bool:
        """A model without a chat template also stops at a blank line, as the worked examples do."""
        if tokens[-1] in self.ends:
            return True
        return not self.is_chat and self._breaks_line(tokens[-1]) and BLANK_LINE in self._decode(tokens).lstrip()

    def _decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def output(self, tokens: Tokens) -> str:
        text = self._decode(tokens[:-1] if tokens and tokens[-1] in self.ends else tokens)
        stop = -1 if self.is_chat else text.find(BLANK_LINE, len(text) - len(text.lstrip()))
        return text if stop < 0 else text[:stop]
