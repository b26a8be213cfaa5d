"""One handler for each request type. A handler validates its request fully before it changes any state."""

from collections.abc import Callable
from datetime import date
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from jobdsl.scheduling import requests
from jobdsl.scheduling.calling_notebook import GetCallingNotebook
from jobdsl.scheduling.clock import check_run_date
from jobdsl.scheduling.debug_target import GetDebugTarget
from jobdsl.scheduling.handlers import (
    backfill,
    calling_notebook,
    control,
    create,
    debug_target,
    job_handle,
    occurrences,
    overview,
    queries,
    users,
)
from jobdsl.scheduling.occurrence_requests import ListIncidents, ListOccurrences, RerunStale
from jobdsl.scheduling.overview import FindJobs, GetOverview, ListActiveRuns

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

type _Handler = Callable[[Scheduler, Any, Caller], Any]

_BINDINGS: list[tuple[type, _Handler]] = [
    requests.Submit.bind_handler(create.submit_runs),
    requests.Define.bind_handler(create.define_job),
    requests.DefineAll.bind_handler(create.define_all),
    requests.GetDefinition.bind_handler(create.get_definition),
    requests.Trigger.bind_handler(create.trigger_job),
    requests.StartBackfill.bind_handler(backfill.start_backfill),
    requests.GetBackfill.bind_handler(backfill.get_backfill),
    requests.ListJobs.bind_handler(queries.list_jobs),
    requests.GetJob.bind_handler(queries.get_job),
    requests.ListRuns.bind_handler(queries.list_runs),
    requests.GetRun.bind_handler(queries.get_run),
    requests.AwaitRuns.bind_handler(queries.await_runs),
    requests.ExplainWait.bind_handler(queries.explain_wait),
    requests.ReadFile.bind_handler(queries.read_file),
    requests.GetPreviousRun.bind_handler(queries.get_previous_run),
    requests.GetSource.bind_handler(queries.get_source),
    requests.ListNotifications.bind_handler(queries.list_notifications),
    requests.ListActions.bind_handler(queries.list_actions),
    requests.GetCurrentJob.bind_handler(job_handle.get_current_job),
    requests.GetPayload.bind_handler(job_handle.get_payload),
    requests.CommitJob.bind_handler(job_handle.commit_job),
    requests.Reschedule.bind_handler(job_handle.reschedule_job),
    requests.DeleteJob.bind_handler(job_handle.delete_job),
    requests.Cancel.bind_handler(control.cancel_run),
    requests.Pause.bind_handler(control.pause_run),
    requests.Resume.bind_handler(control.resume_run),
    requests.SetPriority.bind_handler(control.set_priority),
    requests.PauseSchedule.bind_handler(control.pause_schedule),
    requests.ResumeSchedule.bind_handler(control.resume_schedule),
    requests.SuspendQueue.bind_handler(control.suspend_queue),
    requests.ResumeQueue.bind_handler(control.resume_queue),
    requests.Purge.bind_handler(control.purge_runs),
    requests.MarkRead.bind_handler(control.mark_read),
    requests.Redeliver.bind_handler(control.redeliver),
    requests.Stop.bind_handler(control.authorize_stop),
    requests.WhoAmI.bind_handler(users.get_caller_name),
    requests.ListAccounts.bind_handler(users.list_accounts),
    requests.CreateAccount.bind_handler(users.create_account),
    requests.DeleteAccount.bind_handler(users.delete_account),
    requests.SetPassword.bind_handler(users.set_password),
    requests.SetMembership.bind_handler(users.set_membership),
    requests.SetPermission.bind_handler(users.set_permission),
    requests.SetCaps.bind_handler(users.set_caps),
    GetCallingNotebook.bind_handler(calling_notebook.get_calling_notebook),
    ListOccurrences.bind_handler(occurrences.list_occurrences),
    ListIncidents.bind_handler(occurrences.list_incidents),
    RerunStale.bind_handler(backfill.rerun_stale),
    GetDebugTarget.bind_handler(debug_target.get_debug_target),
    GetOverview.bind_handler(overview.get_overview),
    FindJobs.bind_handler(overview.find_jobs),
    ListActiveRuns.bind_handler(overview.list_active_runs),
]
_HANDLERS = dict(_BINDINGS)
REQUESTS = (requests.Login, requests.GetStatus, *_HANDLERS)


def handle(scheduler: Scheduler, request: requests.Request[Any], user_token: str, run_token: str) -> Any:
    """Authenticate the caller by `user_token` and `run_token`, and return the response of the handler of `request`."""
    match request:
        case requests.Login():
            return scheduler.accounts.login(request.user, request.password)
        case requests.GetStatus():
            return queries.get_status(scheduler, user_token, run_token)
        case requests.Stop(make_way=True):
            return None  # `jobdsl serve` needs no login: it changes only which process schedules.
    for value in astuple(request):
        if type(value) is date:
            check_run_date(value)
    return _HANDLERS[type(request)](scheduler, request, scheduler.accounts.identify(user_token, run_token))
