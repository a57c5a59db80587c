"""Each protocol's request bodies, and how it writes a response."""
