"""The gain report: how fast a model will run on a device, what rewriting gains, and what limits it."""

from layoutc.report.api import Report, forecast
from layoutc.report.remedies import Draft
from layoutc.report.scenario import Scenario

__all__ = ["Draft", "Report", "Scenario", "forecast"]
