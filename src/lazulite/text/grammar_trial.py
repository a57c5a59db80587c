"""A script that compiles the Lark on stdin, and is killed after the seconds that it is given.

llguidance's own limits miss some grammars that take minutes, and a thread cannot be stopped.
It imports nothing of Lazulite's, to start quickly.
"""

import re
import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper


class _Bytes:
    """A token for each byte, and a special one for whatever the grammar may name."""

    bos_token_id, eos_token_id = None, 256

    def __init__(self, lark: bytes) -> None:
        names = sorted({b"<end>", *re.findall(rb"<[^<>\s]+>", lark)})
        self.tokens = [*(bytes([byte]) for byte in range(256)), *names]
        self.special_token_ids = list(range(256, len(self.tokens)))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(lark: bytes) -> None:
    lark = re.sub(rb"<\[[\d^, -]+\]>", b"<[256]>", lark)
    table = LLTokenizer(TokenizerWrapper(_Bytes(lark)))
    LLMatcher(table, LLMatcher.grammar_from_lark(lark.decode()), log_level=0).compute_bitmask()


if __name__ == "__main__":
    seconds, stack_bytes = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    threading.stack_size(stack_bytes)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read()]).start()
