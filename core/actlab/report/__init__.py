"""Presents runs to people and to other programs: as tables, HTML, CSV, JSON, a zip or a script."""
