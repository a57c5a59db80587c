"""The op table, and the tests and the report that it drives. An op has a row under `table/`."""
