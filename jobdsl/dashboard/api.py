"""The requests that the front end may send, and the backend that handles them."""

import contextlib
import logging
import threading
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from jobdsl.dashboard import actions, forms, incidents, list_handlers, pipelines, provenance, results, timeline
from jobdsl.dashboard.messages import Row, UiContext, UiMessage
from jobdsl.errors import Error
from jobdsl.scheduling import requests

HOST_TIMEOUT_SECONDS = 6.0
_PROBE_INTERVAL_SECONDS = 0.5

AllowedRequest = (
    list_handlers.Health | list_handlers.JobList | list_handlers.JobDetails | list_handlers.RunList
    | list_handlers.NotificationList
    | incidents.IncidentList | pipelines.Pipeline | timeline.RunTimeline
    | results.RunDetails | results.RunLog | results.RunValue | results.RunCharts | results.RunNotebook
    | results.RunSource | results.Download | results.DownloadPart | results.Trend | provenance.RunProvenance
    | forms.FormFields | forms.PathCompletions | forms.NextSlots | forms.ScheduleFile | forms.EditJob
    | forms.BodyParameters | actions.JobDependents
    | actions.RunNow | actions.RerunDay | actions.RerunAdHoc | actions.RerunStaleResults | actions.BackfillJob
    | actions.StartScheduler | actions.LogIn
    | requests.Cancel | requests.Pause | requests.Resume | requests.SetPriority | requests.MarkRead
    | requests.PauseSchedule | requests.ResumeSchedule | requests.SuspendQueue | requests.ResumeQueue
    | requests.DeleteJob
)  # fmt: skip
_Batch = Annotated[list[Any], Meta(max_length=16)]


class Backend:
    """Handles the front end's requests. It is thread-safe."""

    def __init__(self, context: UiContext) -> None:
        self.context = context
        self._probe: threading.Thread | None = None

    def handle_batch(self, messages: object) -> list[Row]:
        """Return an object with a `response` or an `error` key for each request in `messages`, which is decoded
        JSON.
        """
        try:
            batch = msgspec.convert(messages, _Batch)
        except (msgspec.ValidationError, UnicodeError) as error:
            return [{"error": f"The request is not valid: {error}"}]
        error_message = "The scheduler does not answer. Its process may be suspended, or busy."
        if self._is_host_responsive():
            if (replies := self._handle_while_responsive(batch)) is not None:
                return replies
            error_message += " An action that was just sent may still take effect."
        return [{"error": error_message, "is_unresponsive": True} for _ in batch]

    def _handle_while_responsive(self, batch: _Batch) -> list[Row] | None:
        """Return the replies to `batch`, or None if the host stops responding before they are complete."""
        replies: list[Row] = []
        handler = threading.Thread(target=replies.extend, args=[map(self._handle_request, batch)], daemon=True)
        handler.start()
        handler.join(_PROBE_INTERVAL_SECONDS)
        while handler.is_alive():
            if not self._is_host_responsive():
                return None
            handler.join(_PROBE_INTERVAL_SECONDS)
        return replies

    def _is_host_responsive(self) -> bool:
        """Return whether the host responds to a status request within `HOST_TIMEOUT_SECONDS`.

        A suspended host would block each request for minutes, and then execute all the queued actions.
        """
        probe = self._probe
        if probe is None or not probe.is_alive():
            probe = threading.Thread(target=self._request_status, daemon=True)
            probe.start()
            self._probe = probe
        probe.join(HOST_TIMEOUT_SECONDS)
        return not probe.is_alive()

    def _request_status(self) -> None:
        with contextlib.suppress(Error):
            self.context.session.status()

    def _handle_request(self, fields: object) -> Row:
        # Each request is validated separately, so that an invalid form field does not fail the page's other queries.
        try:
            message = msgspec.convert(fields, AllowedRequest)
        except (msgspec.ValidationError, UnicodeError) as error:
            return {"error": f"The request is not valid: {error}"}
        try:
            if isinstance(message, UiMessage):
                return {"response": msgspec.to_builtins(message.handle(self.context))}
            return {"response": msgspec.to_builtins(self.context.session.request(message))}
        except Error as error:
            return {"error": str(error)}
        except Exception as error:
            # Without a response, the front end would wait indefinitely.
            logging.getLogger(__name__).exception("The dashboard could not handle %r", message)
            return {"error": f"The dashboard failed: {type(error).__name__}: {error}"}
