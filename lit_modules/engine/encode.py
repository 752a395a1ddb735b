"""Prompts and answers as token ids, the same in training and in evaluation."""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from datamodules.errors import UserError
from datamodules.prompts import MARK, Prompt, Slot, cut
from lit_modules.engine.grammar import trie_of
from lit_modules.engine.template import ChatTemplate
from lit_modules.engine.tree import Tokens

ANCHOR = "\n"
"""Precedes an answer while it is tokenised, so that SentencePiece adds no space of its own."""
BLANK_LINE = "\n\n"
LONGEST_TOKEN = 32
SPACE_MARKS = "Ġ▁"
"""A byte-level vocabulary and SentencePiece write a leading space so."""


class Encoded(NamedTuple):
    text: str
    tokens: Tokens
    was_cut: bool
    prompt: Prompt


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


class PromptTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        end_tokens: Sequence[int] = (),
        processor: Any = None,
        after_generation_prompt: bool = False,
    ) -> None:
        """An image-text model's `processor` holds its chat template."""
        self.stock = tokenizer
        self.max_length = max_length
        self.dropped_before_slot = ""
        self.slot_tokens: Callable[[Slot], Tokens] | None = None
        self._tokenizer = text_tokenizer(tokenizer)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._special_name = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self.is_chat = bool((processor or tokenizer).chat_template)
        self.template = ChatTemplate(tokenizer, processor, after_generation_prompt) if self.is_chat else None
        self._frames = cache(self._frame)
        self.pieces = lru_cache(8192)(self.answers)
        self.trie = lru_cache(2048)(lambda pieces, first: trie_of(pieces, self.pieces(pieces, first), self.end))
        self.longest_piece = lru_cache(8192)(lambda pieces, first: max(map(len, self.pieces(pieces, first))))
        self._breaks_line = cache(lambda token: "\n" in self._tokenizer.decode([token]))

        self._anchor = self._ids([ANCHOR])[0]
        self._start: Tokens = []
        self.answer_prefix = " "
        self.end = tokenizer.eos_token_id
        if self.template:
            self.answer_prefix = self.template.answer_prefix
            closing = self._ids([self.template.closing], literal=False)[0]
            self.end = next((token for token in closing if token in self._special), self.end)
        if not self.is_chat or (processor and not self._frames(1)[0].startswith(tokenizer.bos_token or "")):
            self._start = [token for token in tokenizer.encode("a")[:1] if token in self._special]
        if self.end is None:
            raise UserError("The model's tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        self.ends = {self.end, tokenizer.eos_token_id, *end_tokens} - {None}
        line_breaks = [] if self.is_chat else [self._ids([f"a{text}"])[0][-1] for text in ("\n", BLANK_LINE)]
        self.stop_token_ids = sorted({*self.ends, *line_breaks})
        """Tokens that show an option to be complete."""

    @cached_property
    def _marking(self) -> Tokenizer:
        """Knows a slot's mark as one token. Prompts without slots may hold that character as text."""
        tokenizer = text_tokenizer(self.stock)
        tokenizer.add_tokens([AddedToken(MARK, normalized=False)])
        return tokenizer

    def _ids(self, texts: list[str], literal: bool = True, marked: bool = False) -> list[Tokens]:
        tokenizer = self._marking if marked else self._tokenizer
        tokenizer.encode_special_tokens = literal
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        tokenizer.encode_special_tokens = True
        return [encoding.ids for encoding in encodings]

    def _frame(self, turns: int) -> list[str]:
        """The template's own text, before, between and after the turns."""
        return self.template.frames(turns) if self.template else ["", ""]

    def _spans(self, prompt: Prompt) -> list[str]:
        """The template's text and the turns' text, by turns."""
        turns = [turn["content"] for turn in prompt.messages()] if self.is_chat else [prompt.plain_text()]
        spans = []
        for frame, turn in zip(self._frames(len(turns)), [*turns, ""], strict=True):
            spans += [frame.removesuffix(self.dropped_before_slot) if turn.startswith(MARK) else frame, turn]
        return spans

    def text(self, prompt: Prompt) -> str:
        return "".join([*(self._special[token] for token in self._start), *self._spans(prompt)])

    def defused(self, text: str) -> str:
        """With a space inside each name of a special token."""
        return self._special_name.sub(lambda name: f"{name[0][0]} {name[0][1:]}", text)

    def tokens(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        spans = list(map(self._spans, prompts))
        slots = [prompt.slots() for prompt in prompts]
        rows = self._ids(["".join(pieces) for pieces in spans], not self.is_chat, any(slots))
        for number, pieces in enumerate(spans):
            if self.is_chat and any(map(self._special_name.search, pieces[1::2])):
                rows[number] = self._with_literal_turns(pieces, any(slots))
        return [self._start + self._with_slots(row, row_slots) for row, row_slots in zip(rows, slots, strict=True)]

    def _with_slots(self, row: Tokens, slots: list[Slot]) -> Tokens:
        if not slots:
            return row
        assert self.slot_tokens
        mark = self._marking.token_to_id(MARK)
        waiting = iter(slots)
        return [piece for token in row for piece in (self.slot_tokens(next(waiting)) if token == mark else (token,))]

    def _with_literal_turns(self, spans: list[str], marked: bool) -> Tokens:
        """Only the template, whose spans come first and then every other time, may give special tokens."""
        tokens: Tokens = []
        text = ""
        for number, span in enumerate(spans):
            place = 0
            for match in self._special_name.finditer(span) if number % 2 == 0 else ():
                tokens += self._ids([text + span[place : match.start()]], marked=marked)[0]
                tokens += self._ids([match[0]], literal=False)[0]
                text = ""
                place = match.end()
            text += span[place:]
        return tokens + self._ids([text], marked=marked)[0]

    def prompts(
        self, prompts: Sequence[Prompt], limits: Sequence[int], text_tokens: int | None, field_tokens: int | None = None
    ) -> list[Encoded]:
        """Cut product text until each prompt leaves room for an answer of its limit."""
        budgets = dict.fromkeys(range(len(prompts)), min(text_tokens or self.max_length, self.max_length))
        result = {}
        ends = cache(partial(token_ends, self._tokenizer, self.max_length))
        while budgets:
            short = {
                n: prompts[n].shortened(partial(cut, budget=budgets[n], token_ends=ends, each=field_tokens))
                for n in budgets
            }
            for (number, prompt), tokens in zip(short.items(), self.tokens(list(short.values())), strict=True):
                excess = len(tokens) + limits[number] - self.max_length
                if excess <= 0:
                    result[number] = Encoded(
                        prompt.with_slots(self.text(prompt)), tokens, prompt != prompts[number], prompt
                    )
                    del budgets[number]
                elif budgets[number] == 0:
                    raise UserError(
                        f"Even without product text, a prompt takes {len(tokens)} tokens and its answer up to "
                        f"{limits[number]}, but the length limit is {self.max_length}. "
                        "Raise max_length, or lower shots, candidates or max_new_tokens."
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
        texts = [(self.answer_prefix if first else "") + text for text in texts]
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

    def begins_word(self, previous: int, token: int) -> bool:
        """A number's unit counts as a part of it. Scripts without spaces may begin a word anywhere."""
        before = self._decode([previous])
        text = self._decode([previous, token])[len(before) :]
        goes_on = text[:1].isascii() and text[:1].isalnum() and not before[-1:].isspace()
        return not (goes_on or before[-1:].isdigit() or text.strip()[:1].isdigit())

    def spellings(self, token: int) -> Tokens:
        """Gives the tokens that differ from this one only in the case of A to Z, or in a leading space."""
        return self._spellings.get(token) or [token]

    @cached_property
    def _spellings(self) -> dict[int, Tokens]:
        by_word: dict[str, Tokens] = {}
        for piece, token in self._tokenizer.get_vocab().items():
            word = piece.lstrip(SPACE_MARKS)
            if word.isascii() and word.isalpha():
                by_word.setdefault(word.lower(), []).append(token)
        return {token: tokens for tokens in map(sorted, by_word.values()) for token in tokens}

    def _decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def output(self, tokens: Tokens) -> str:
        text = self._decode(tokens[:-1] if tokens and tokens[-1] in self.ends else tokens)
        stop = -1 if self.is_chat else text.find(BLANK_LINE, len(text) - len(text.lstrip()))
        return text if stop < 0 else text[:stop]
