"""Why a request's condition cannot be had. A server maps each to a code of its own."""

from selfcond.errors import SelfcondError


class ConditionError(SelfcondError):
    """`where` is the part of the request at fault, such as "condition.0.k"."""

    def __init__(self, message: str, where: str = "condition") -> None:
        super().__init__(message)
        self.where = where


class UnknownConcept(ConditionError):
    """The folder has no file of that name."""


class UnusableConcept(ConditionError):
    """The file is damaged, or was made on another model."""


class UnreadableFolder(ConditionError):
    """The folder or a file in it cannot be read now. The fault is the server's, not the request's."""
