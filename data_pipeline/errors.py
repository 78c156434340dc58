"""The one exception for mistakes that the user can fix."""


class UserError(Exception):
    """Its message names the cause and the fix. Commands print it without a traceback and exit with 2."""
