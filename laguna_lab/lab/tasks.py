"""Task accuracy: comparing two results of lm-evaluation-harness, and its command line. harness.py has the model."""

import importlib
import math
import numbers
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from .intervals import confidence_interval
from .table import Table

Results = Mapping[str, Any]  # what lm_eval.simple_evaluate returns
Measure = tuple[str, str, str]  # a task, a metric, and the filter that takes the answer out of the model's text
Question = tuple[int, str]  # its number in the task, and a hash of its content


def compare_tasks(first: Results, second: Results) -> Table:
    """A row for each task and metric: both means, and `second` minus `first` with its 95% interval.

    Questions are paired. Two settings of a model answer most questions alike, so the interval is much narrower than
    their two standard errors suggest.
    """
    ours, theirs = _scores(first), _scores(second)
    rows, pools = Table(), defaultdict(list)
    for measure in ours | theirs:
        task, metric, text_filter = measure
        if ours.get(measure, {}).keys() != theirs.get(measure, {}).keys():
            raise LagunaError(f"The two results differ in the questions of {task}, so {metric} cannot be paired.")
        pairs = [(score, theirs[measure][question]) for question, score in ours[measure].items()]
        rows.append(_row(measure, np.array(pairs)))
        pools[metric, text_filter].append(pairs)
    rows += [_row(("all", *key), np.concatenate(tasks)) for key, tasks in pools.items() if len(tasks) > 1]
    return rows


def _scores(results: Results) -> dict[Measure, dict[Question, float]]:
    """Each question's score, by the metrics that are means over questions. Perplexity and BLEU are not."""
    if not isinstance(results, Mapping) or not {"results", "samples"} <= results.keys():
        raise LagunaError("compare_tasks takes two results of lm_eval.simple_evaluate, run with log_samples=True.")
    scores = defaultdict[Measure, dict[Question, float]](dict)
    for task, samples in results["samples"].items():
        for sample in samples:
            for metric in sample["metrics"]:
                if isinstance(score := sample[metric], numbers.Real | np.bool_):
                    scores[task, metric, sample["filter"]][sample["doc_id"], sample["doc_hash"]] = float(score)

    def is_mean(task: str, metric: str, text_filter: str) -> bool:
        reported = results["results"][task].get(f"{metric},{text_filter}", math.nan)
        return math.isclose(reported, np.mean([*scores[task, metric, text_filter].values()]), rel_tol=1e-6)

    if not (means := {measure: each for measure, each in scores.items() if is_mean(*measure)}):
        raise LagunaError("These results have no metric that is a mean over questions, as accuracy is.")
    return means


def _row(measure: Measure, pairs: np.ndarray) -> dict[str, Any]:  # [questions, 2]
    differences, (first, second) = pairs[:, 1] - pairs[:, 0], pairs.mean(axis=0).tolist()
    interval = None
    if np.isin(pairs, (0, 1)).all():
        # One more gain and one more loss are counted. Or a few questions with no change would give a width of 0.
        _, low, high = confidence_interval(np.append(differences, [1, -1]))
        interval = [max(low, -1.0), min(high, 1.0)]
    elif len(pairs) > 1:
        interval = list(confidence_interval(differences)[1:])
    return dict(zip(("task", "metric", "filter"), measure, strict=True)) | {
        "questions": len(pairs),
        "first": first,
        "second": second,
        "difference": second - first,
        "difference_interval": interval,
        "higher": int((differences > 0).sum()),
        "lower": int((differences < 0).sum()),
    }


def main() -> None:
    """`laguna-lm-eval` is `lm_eval` with our model registered. The harness itself has no way to find a plugin."""
    try:
        importlib.import_module("laguna_lab.lab.harness")
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    except LagunaError as error:
        sys.exit(f"Error: {error}")
