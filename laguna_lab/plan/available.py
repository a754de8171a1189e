"""A forward for released programs. New code imports system/available.py."""

from ..system.available import available_memory, peak_rss_bytes

__all__ = ["peak_rss_bytes"]
__all__ += ["available_memory"]  # TEMPORARY: for lab/hooks.py, plan/budget.py, plan/report.py and tests/test_plan.py
