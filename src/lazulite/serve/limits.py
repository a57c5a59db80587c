"""The limits that no flag changes. The manual lists them."""

BODY_BYTES = 8 << 20
UPLOADING_BYTES = 256 << 20  # of all the bodies that are still arriving
UNSENT_BYTES = 16 << 20  # of a stream whose client is behind
PATIENCE_SECONDS = 60  # for a request to arrive, and for a client to take more of a response

ITEMS = 16384  # in any list of a request, but one of tokens
CHOICES = 128
TEXTS = 2048
TEXT_CHARACTERS = 1_000_000  # Counting all the tokens of more would take seconds, only to refuse.
TOOLS = 512
TOP_LOGPROBS = 20
STOP_STRINGS, STOP_LENGTH = 64, 512
