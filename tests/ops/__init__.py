"""The op table, and the tests that it drives. To add an op, give it a row under `table/`."""
