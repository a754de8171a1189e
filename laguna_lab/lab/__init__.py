"""The lab: probes, traces, the simulator, live comparisons and measures of quality. docs/lab.md describes these names.

The plots are in `laguna_lab.lab.plots`, which imports matplotlib.
"""

from ..experts.policy import Policy, ScoredPolicy
from ..experts.prefetch import Lookahead
from .hooks import activations, force_route, hook, lower_top_k, switch_off
from .live import ab
from .recorder import record
from .simulator import lru_curve, simulate, sweep
from .trace import Trace
from .trace_files import read_trace, write_trace

__all__ = [
    "Lookahead",
    "Policy",
    "ScoredPolicy",
    "Trace",
    "ab",
    "activations",
    "force_route",
    "hook",
    "lower_top_k",
    "lru_curve",
    "read_trace",
    "record",
    "simulate",
    "sweep",
    "switch_off",
    "write_trace",
]
