"""A recording in, Altair charts out: for the pages, the report and notebooks."""
