"""The atlas: one HTML page about many concepts' experts."""

from selfcond.report.page import Detail
from selfcond.report.running import write_report

__all__ = ["Detail", "write_report"]
