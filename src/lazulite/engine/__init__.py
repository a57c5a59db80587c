"""The one generation loop: requests join and leave a ragged batch while it runs."""

from lazulite.engine.engine import Engine
from lazulite.engine.logprobs import Logprobs
from lazulite.engine.request import Request
from lazulite.engine.sampling import Sampling

__all__ = ["Engine", "Logprobs", "Request", "Sampling"]
