"""The atlas: one HTML page about many concepts' experts."""

from selfcond.report.detail import Detail
from selfcond.report.reporting import write_report

__all__ = ["Detail", "write_report"]
