"""Where a table keeps a concept."""

from dataclasses import dataclass

from selfcond.errors import SelfcondError
from selfcond.io.delimited import normalise_header
from selfcond.io.reading import excerpt


@dataclass(frozen=True)
class Columns:
    """The names of the columns of sentences and of labels, and the label of the positives.

    With `positive`, every other label is negative. Without it, labels are 1 and 0, or the like.
    """

    text: str = "text"
    label: str = "label"
    positive: str | float | None = None

    def __post_init__(self) -> None:
        for what, name in (("text", self.text), ("label", self.label)):
            if not isinstance(name, str) or not name.strip():
                raise SelfcondError(f"the {what} column is {excerpt(name)}; give a column's name")
        if normalise_header(self.text) == normalise_header(self.label):
            raise SelfcondError(
                f"the text and the label are both in the column {excerpt(self.text)}; give --text-column and "
                "--label-column different names"
            )
        if not isinstance(self.positive, str | int | float | None) or not str(self.positive).strip():
            raise SelfcondError(f"the positive label is {excerpt(self.positive)}; give one of the labels")


DEFAULT_COLUMNS = Columns()
