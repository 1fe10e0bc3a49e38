"""Draws a chart's Vega-Lite spec as SVG, so that a report needs no JavaScript to make or to read.

Only the part of Vega-Lite that the reports' charts use is known here, and any other mark is an
error. Start at `drawing.draw`.
"""
