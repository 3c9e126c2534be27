"""What selfcond raises and warns when the cause lies with the input."""


class SelfcondError(Exception):
    """A mistake the user can mend. The message is one line that names the cause and the mend."""


class SelfcondWarning(UserWarning):
    """The work went on, but the user should know something about its result."""
