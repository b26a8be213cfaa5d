"""Response times of the dashboard's back end with 100,000 runs: python benchmarks/dashboard.py"""

import functools
import os
import tempfile

from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext

RUNS = 100_000
REQUESTS = {
    "health": {"type": "Health"},
    "needs attention": {"type": "IncidentList"},
    "jobs": {"type": "JobList"},
    "newest page": {"type": "RunList"},
    "oldest page": {"type": "RunList", "before": 100},
    "search without a match": {"type": "RunList", "search": "absent"},
    "timeline": {"type": "RunTimeline", "hours": 24},
}


def send_request(backend: Backend, request: dict) -> None:
    (reply,) = backend.handle_batch([request])
    assert "response" in reply, reply


def measure_requests(session: jobdsl.Session) -> list[str]:
    backend = Backend(UiContext(session))
    candidates = {name: functools.partial(send_request, backend, request) for name, request in REQUESTS.items()}
    return [format_milliseconds(timing.median) for timing in measure_interleaved(candidates, repeats=5).values()]


def main() -> None:
    os.environ["JOBDSL_BACKGROUND"] = "false"
    with tempfile.TemporaryDirectory() as home, jobdsl.connect(home) as session:
        for number in range(10):
            session.get_run(session.schedule(f"job{number}", abs, 1).run()).wait()
        session.suspend_queue()
        runs = session.map(abs, range(RUNS))
        queued = measure_requests(session)
        session.resume_queue()
        for run in runs:
            run.wait()
        rows = zip(REQUESTS, queued, measure_requests(session), strict=True)
        print_table(f"The dashboard, with {RUNS:,} runs", ["Request", "All queued", "All archived"], rows)


if __name__ == "__main__":
    main()
