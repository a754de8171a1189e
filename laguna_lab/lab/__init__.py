"""The lab: probes, traces, the simulator, live comparisons and measures of quality. docs/lab.md describes these names.

The plots are in `laguna_lab.lab.plots`, which imports matplotlib.
"""

from laguna_lab.experts.policy import Policy, ScoredPolicy
from laguna_lab.experts.prefetch import Lookahead
from .fast_quality import evaluate_fast
from .hooks import activations, force_route, hook, lower_top_k, route_hook, switch_off
from .learned import recall, train_predictor
from .live import ab
from .quality import evaluate
from .recorder import record
from .saliency import saliency
from .simulator import lru_curve, simulate, sweep
from .table import Table
from .tasks import compare_tasks
from .timelines import timeline
from .tokens import logit_lens, token_losses, tokens, top_tokens
from .trace import Trace
from .trace_files import read_trace, write_trace

__all__ = [
    "Lookahead",
    "Policy",
    "ScoredPolicy",
    "Table",
    "Trace",
    "ab",
    "activations",
    "compare_tasks",
    "evaluate",
    "evaluate_fast",
    "force_route",
    "hook",
    "logit_lens",
    "lower_top_k",
    "lru_curve",
    "read_trace",
    "recall",
    "record",
    "route_hook",
    "saliency",
    "simulate",
    "sweep",
    "switch_off",
    "timeline",
    "token_losses",
    "tokens",
    "top_tokens",
    "train_predictor",
    "write_trace",
]
