"""The commands of `lazulite`. They parse, call the library and print, and are not a Python API."""
