"""Lets us run a user's model without changing it, or anything else of theirs.

We never call the user's own modules. `copies` makes a private copy to call instead, `hooks` says
which of the model's hooks that copy needs, and `confinement` stops a pass before its code reaches
outside the copy.
"""
