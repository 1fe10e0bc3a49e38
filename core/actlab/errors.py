"""The one exception for anything that the user can put right."""


class InputError(ValueError):
    """A setting, file or request that cannot be used. The message names the cause."""
