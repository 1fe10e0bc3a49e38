"""The parts of the pages: a folder for each page, and `common` for what several of them share.

This is only state, controls and layout. The maths is all in actlab.
"""
