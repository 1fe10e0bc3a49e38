"""Turns recordings into Altair charts, for the dashboard, the reports and notebooks.

`chart` says what a chart is. `axes`, `marks`, `timeline` and `colours` hold the pieces that charts
are built from, and `board` chooses the charts that show a run. Every other module defines charts.
"""
