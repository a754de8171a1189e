"""The Lab tab: compare cache policies on a trace."""

import html
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import gradio as gr

from .. import lab
from ..lab.trace_files import BUNDLED
from .comparing import COMPARABLE, check_policies, compare, conversation_trace, parse_sizes, uploaded_trace
from .conversation import Conversation
from .host import Host, Stop, Stopped
from .markup import problem
from .parts import QUIET, Jobs

CONVERSATION, UPLOAD = "This conversation", "An upload"
ABOUT = "Replay the experts that a run asked for through other caches. `belady` knows the future: it is the yardstick."

Values = dict[Any, Any]  # by component


class LabTab:
    """The tab that compares cache policies on a trace: of the conversation, bundled, or uploaded."""

    def __init__(self, host: Host, saved: gr.HTML) -> None:
        """`saved` holds the conversation."""
        self.host, self.saved, self.jobs = host, saved, Jobs("A comparison is still running. Stop it, or wait for it.")
        self._folder = tempfile.TemporaryDirectory(prefix="laguna-lab-")
        with gr.Row():
            with gr.Column(scale=1, min_width=320):
                gr.Markdown(ABOUT)
                self.source = gr.Radio([CONVERSATION, *BUNDLED, UPLOAD], value=CONVERSATION, label="Trace")
                self.upload = gr.File(label="A .trace or CSV file", height=130, visible=False, elem_id="upload")
                self.policies = gr.CheckboxGroup(COMPARABLE, value=["lru", "due", "belady"], label="Policies")
                self.sizes = gr.Textbox(label="Cache sizes, in experts", placeholder="1/8, 1/4 and 1/2 of all")
                self.prefetch = gr.Checkbox(label="Replay prefetch too")
                with gr.Row():
                    run = gr.Button("Compare", variant="primary", min_width=100)
                    stop = gr.Button("Stop", min_width=100)
            with gr.Column(scale=2, min_width=340):
                self.status = gr.HTML('<p class="hint">The table and the plots will appear here.</p>', elem_id="lab")
                with gr.Row():
                    self.files = [
                        gr.DownloadButton(f"Download the {x}", size="md", visible=False) for x in ("trace", "report")
                    ]
                self.report = gr.HTML(elem_id="report")

        self.source.change(lambda source: gr.update(visible=source == UPLOAD), self.source, self.upload, **QUIET)
        inputs: set[Any] = {saved, self.source, self.upload, self.policies, self.sizes, self.prefetch}
        run.click(self._run, inputs, [self.status, self.report, *self.files], **QUIET)
        stop.click(self.jobs.stop, **QUIET)

    def _run(self, values: Values, request: gr.Request) -> Iterator[Values]:
        """After a failure, the last results stay."""
        steps = ["Waiting for the model" if values[self.source] == CONVERSATION else "Reading the trace"]
        try:
            with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
                files = Path(folder, "run.trace"), Path(folder, "report.html")
                with self.jobs.one(request) as stop:
                    pool = ThreadPoolExecutor(1)
                    work = pool.submit(self._work, values, files, stop, steps)
                    pool.shutdown(wait=False)
                    while not wait([work], 0.25).done:
                        yield {self.status: f'<p class="hint">{html.escape(steps[0])}…</p>'}
                body = work.result().partition("</style>")[2].removesuffix("</html>\n")  # its text is escaped
                buttons = {b: gr.update(value=str(f), visible=True) for b, f in zip(self.files, files, strict=True)}
                yield {self.status: "", self.report: body, **buttons}  # Gradio copies the files
        except Stopped:
            yield {self.status: '<p class="hint">Stopped.</p>'}
        except Exception as error:
            yield {self.status: problem(self.host.explain(error))}

    def _work(self, values: Values, files: tuple[Path, Path], stop: Stop, steps: list[str]) -> str:
        def tell(step: str) -> None:
            stop.check()
            steps[0] = step

        source, sizes = values[self.source], parse_sizes(values[self.sizes])
        check_policies(values[self.policies])
        if source in BUNDLED:
            trace = lab.read_trace(source)
        elif source == UPLOAD:
            trace = uploaded_trace(values[self.upload])
        else:
            with self.host.using(stop.check) as model:
                trace = conversation_trace(model, Conversation.from_json(values[self.saved]), tell)
                self.host.live.draw(model)
        report = compare(trace, values[self.policies], sizes, values[self.prefetch], tell, files[0].name)
        lab.write_trace(trace, files[0])
        files[1].write_text(report, encoding="utf-8")
        return report
