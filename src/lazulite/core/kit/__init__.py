"""What ops are built with, in the core and in the packages directly on it."""
