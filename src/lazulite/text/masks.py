"""Which tokens a grammar allows next, by llguidance."""

import functools
import re
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

import lazulite.core as mx
from lazulite.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance follows references by recursion, which in a long grammar can overflow a usual stack.
_SHORT_GRAMMAR = 2048  # characters
_LARGE_STACK = 256 * 2**20
_COMPILE_SECONDS = 2  # of the CPU
# Forced text is tokenized at every step, during which all the rows wait.
_MOST_FORCED_BYTES = 16_384
# llguidance takes a token that starts with this byte for a special one. UTF-8 never has it.
_SPECIAL_MARK = b"\xff"

_SCHEMA_PLACE = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")
_OWN_OPTION = re.compile(r" Enable 'coerce_one_of'.*")  # Users cannot set it.

_tables: WeakKeyDictionary[Tokenizer, tuple[set[int], LLTokenizer]] = WeakKeyDictionary()
_tables_lock, _stack_lock = threading.Lock(), threading.Lock()


class GrammarMask:
    """Holds one reply to a Lark grammar. It raises ValueError if that cannot be enforced.

    End tokens, and `stop_tokens` that the grammar names, are allowed only where the reply is
    whole. With `ignore_eos`, an end token comes only if nothing else can.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        lark: str,
        *,
        stop_tokens: Collection[int] = (),
        ignore_eos: bool = False,
    ) -> None:
        self._table = _table(tokenizer)
        self._stop_tokens, self._ignore_eos = list(stop_tokens), ignore_eos
        self._matcher = matcher = _compiled(self._table, lark).deep_copy()
        # A warning tells of something that would be ignored.
        faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if faults:
            raise ValueError(f"The reply's format cannot be enforced: {_brief(faults[0])}")
        # It trails the reply, to judge the text before a stop string.
        self._trailing, self._trailed = matcher.deep_copy(), 0
        self._bits()

    @property
    def is_finished(self) -> bool:
        """Whether the reply is whole, and nothing more can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self, size: int) -> mx.array:
        """For each of `size` tokens, whether it may come next."""
        bits = np.frombuffer(self._bits(), np.uint8)
        # With a larger `count`, the tokens that only the model has are ruled out.
        count = max(size, self._table.vocab_size)
        allowed = np.unpackbits(bits, count=count, bitorder="little").view(np.bool_)
        if self._stop_tokens and not self._matcher.is_accepting():
            allowed[self._stop_tokens] = False
        ends = self._table.eos_tokens
        if self._ignore_eos and np.count_nonzero(allowed) > np.count_nonzero(allowed[ends]):
            allowed[ends] = False
        return mx.array(allowed[:size])

    def accept(self, token: int) -> None:
        """Note that `token` came next."""
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._matcher.compute_ff_tokens()

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, one after the other."""
        size = self._table.vocab_size
        known = next((at for at, token in enumerate(tokens) if token >= size), len(tokens))
        return self._matcher.validate_tokens(tokens[:known]) if known else 0

    def is_whole(self, tokens: Sequence[int], rest: bytes) -> bool:
        """Whether the reply could end after these first tokens of it, and `rest` of the next."""
        trailing = self._trailing
        if len(tokens) < self._trailed:
            trailing.rollback(self._trailed - len(tokens))
        trailing.consume_tokens(list(tokens[self._trailed :]))
        self._trailed = len(tokens)
        more = self._table.tokenize_bytes(rest)
        taken = trailing.try_consume_tokens(more)
        is_whole = taken == len(more) and not trailing.is_error() and trailing.is_accepting()
        trailing.rollback(taken)
        return is_whole

    def _bits(self) -> bytes:
        if len(self._matcher.compute_ff_bytes()) > _MOST_FORCED_BYTES:
            raise ValueError(
                f"The reply's format dictates more than {_MOST_FORCED_BYTES:,} bytes in a row."
            )
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def _check(self) -> None:
        if self._matcher.is_error():
            fault = _brief(self._matcher.get_error())
            raise ValueError(f"The reply's format cannot be enforced: {fault}")


class _Spellings:
    """A tokenizer as llguidance reads one, with each token's bytes as `Detokenizer` gives them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer._vocabulary
        # llguidance needs an end token, so a tokenizer with none gets one past its last.
        self.ends = sorted(tokenizer.eos_token_ids) or [tokenizer.vocab_size]
        self.eos_token_id = self.ends[0]
        special = tokenizer._special.union(self.ends)
        self.special_token_ids = sorted(special)
        size = max(tokenizer.vocab_size, self.ends[-1] + 1)
        self.tokens = [
            (spelling or b"<>")
            if token in special
            else b""
            if _SPECIAL_MARK in spelling
            else spelling
            for token, spelling in enumerate(map(tokenizer.token_bytes, range(size)))
        ]
        self._texts = [b"" if token in special else text for token, text in enumerate(self.tokens)]
        self._by_text = {text: token for token, text in enumerate(self._texts) if text}
        self._longest = max(map(len, self._by_text), default=1)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this in the middle of a reply: the usual ones, if they do."""
        # A tokenizer may put a space before a text, so the second try starts with another line.
        for lead in (b"", b"\n"):
            tokens, length = self._vocabulary.encode((lead + text).decode()), 0
            for first in reversed(range(len(tokens))):
                if not (spelling := self._texts[tokens[first]]):
                    break
                if (length := length + len(spelling)) >= len(text):
                    if b"".join(self._texts[token] for token in tokens[first:]) == text:
                        return tokens[first:]
                    break
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(text):
            pieces = (text[at : at + length] for length in range(self._longest, 0, -1))
            if (piece := next(filter(self._by_text.__contains__, pieces), None)) is None:
                break
            tokens.append(self._by_text[piece])
            at += len(piece)
        return tokens


@functools.lru_cache(maxsize=8)
def _compiled(table: LLTokenizer, lark: str) -> LLMatcher:
    """A matcher to copy. A request's choices, and an agent's turns, repeat a grammar."""

    def matcher() -> LLMatcher:
        return LLMatcher(table, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)

    if len(lark) <= _SHORT_GRAMMAR:
        return matcher()
    _require_quick(lark)
    with ThreadPoolExecutor(1) as executor, _stack_lock:
        usual = threading.stack_size(_LARGE_STACK)
        try:
            compiling = executor.submit(matcher)
        finally:
            threading.stack_size(usual)
    return compiling.result()


def _require_quick(lark: str) -> None:
    script = Path(__file__).with_name("grammar_trial.py")
    command = [sys.executable, "-P", str(script), str(_COMPILE_SECONDS), str(_LARGE_STACK)]
    # In a session of its own, it does not take the Ctrl-C that drains a server.
    trial = subprocess.run(
        command, input=lark.encode(), capture_output=True, start_new_session=True
    )
    if trial.returncode < 0:
        raise ValueError(
            f"The reply's format cannot be enforced: it does not compile within "
            f"{_COMPILE_SECONDS} seconds. Make it smaller."
        )


def _table(tokenizer: Tokenizer) -> LLTokenizer:
    """Made once for each tokenizer, as it takes a few tenths of a second."""
    with _tables_lock:
        ends, table = _tables.get(tokenizer, (None, None))
        if table is None or ends != tokenizer.eos_token_ids:
            spellings = _Spellings(tokenizer)
            table = LLTokenizer(TokenizerWrapper(spellings), eos_token=spellings.ends)
            _tables[tokenizer] = set(tokenizer.eos_token_ids), table
        return table


def _brief(fault: str) -> str:
    """One line, without the listing of the grammar, which for a schema is not the user's text."""
    lines = [line.strip() for line in _OWN_OPTION.sub("", fault).splitlines()]
    listing = next((at for at, line in enumerate(lines) if line.partition(" |")[0].isdigit()), None)
    words = " ".join(
        line for line in lines[:listing] if line.strip("^") and line != "<non-verbose/>"
    )
    return f"{_SCHEMA_PLACE.sub('', words):.400}".rstrip(".") + "."
