"""The limits that no flag changes. The manual lists them."""

BODY_BYTES = 8 << 20
UPLOADING_BYTES = 256 << 20  # of all the bodies that are still arriving
UNSENT_BYTES = 16 << 20  # of a stream whose client is behind
PATIENCE_SECONDS = 60  # for a request to arrive, and for a client to take more of a response

CHOICES = 128
TEXTS = 2048
TOOLS = 512
TOP_LOGPROBS = 20
STOP_STRINGS, STOP_LENGTH = 64, 512
