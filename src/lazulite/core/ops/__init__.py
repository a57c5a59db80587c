"""The ops of `lazulite.core`, a file for each family."""
