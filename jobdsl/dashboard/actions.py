"""Requests that start runs. Each has a preview mode, so that the user can confirm what will run."""

from datetime import date

from msgspec.structs import astuple

from jobdsl.api.definition.parameter_checks import check_trigger_parameters
from jobdsl.api.session import connect
from jobdsl.dashboard.messages import Row, Text, UiContext, UiMessage
from jobdsl.dashboard.parameter_fields import FieldText, parse_parameter_lines
from jobdsl.dashboard.pipelines import Dependencies
from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import ListOccurrences, RerunStale
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime, to_instant

_MAX_PREVIEW_RUNS = 1000


class RunNow(UiMessage):
    """Start one unscheduled run for `day`, which defaults to today in the job's time zone.

    Unlike in `Trigger`, whose parameters a worker would unpickle, `parameters` is text: lines of NAME=VALUE.
    With `is_repair`, it is refused once another run has succeeded for `day`.
    """

    job: Text
    day: date | None = None
    parameters: FieldText = ""
    is_repair: bool = False
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        session = context.session
        job = session.job(self.job).view.job
        if self.is_repair and (latest := session.get_run(job.name, self.day).record()).state is State.FINISHED:
            raise Error(f"{job.name} has since succeeded for {self.day}. To repeat it, open the run {latest.id}.")
        parameters = parse_parameter_lines(self.parameters)
        check_trigger_parameters(session, job.key, parameters)
        if not self.preview:
            return {"runs": [session.request(requests.Trigger(job.key, parameters, date=self.day))]}
        return {
            "day": self.day or to_datetime(to_instant(session.now()), job.options.timezone).date(),
            "timezone": job.options.timezone,
            "dependents": Dependencies(session).find_followers(job.name),
            "parameters": {name: parameter.text for name, parameter in job.parameters.items()},
            "takes_parameters": job.owner == session.whoami(),
        }


class BackfillJob(UiMessage):
    """Run the slots from `first` to `last` that have not succeeded."""

    job: Text
    first: date
    last: date
    downstream: bool = False
    force: bool = False
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        request = requests.StartBackfill(
            self.job, self.first, self.last, False, self.downstream, self.force, self.preview
        )
        return _serialize_plan(context.session.request(request))


class RerunDay(UiMessage):
    """Run the slots of `day` again. Without `all_slots`, skip those that succeeded."""

    job: Text
    day: date
    all_slots: bool = False
    downstream: bool = False
    force: bool = False
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        session = context.session
        job = session.job(self.job).view.job
        occurrences = session.request(ListOccurrences([job.name], self.day, self.day))
        has_succeeded = any(occurrence.state is State.FINISHED for occurrence in occurrences)
        repeat = self.all_slots or not has_succeeded
        if repeat or any(occurrence.covered_slot for occurrence in occurrences):
            plan = session.request(
                requests.StartBackfill(job.key, self.day, self.day, repeat, self.downstream, self.force, self.preview)
            )
        else:
            plan = requests.BackfillPlan("", job.options.timezone, [], [], [])
        return _serialize_plan(plan) | {"has_choice": has_succeeded}


class RerunAdHoc(UiMessage):
    """Repeat the ad hoc `run` with its parameters."""

    run: Text
    downstream: bool = False
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        run = context.session.request(requests.GetRun(self.run))
        request = requests.StartBackfill(
            run.job, run.date, run.date, True, self.downstream, False, self.preview, run.id
        )
        return _serialize_plan(context.session.request(request))


class RerunStaleResults(UiMessage):
    """Run the stale results of `job`, or else of all the user's jobs, in dependency order."""

    job: Text = ""
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        return _serialize_plan(context.session.request(RerunStale(self.job, self.preview)))


class JobDependents(UiMessage):
    """List the jobs that directly or indirectly wait for the job `name`, for the confirmation of its deletion."""

    name: Text

    def handle(self, context: UiContext) -> list[str]:
        return Dependencies(context.session).find_downstream(self.name)


class StartScheduler(UiMessage):
    """Start a scheduler that was stopped."""

    def handle(self, context: UiContext) -> None:
        session = context.session
        session.whoami()
        # A new persistent session wakes the scheduler, and closing it hands the work over to a background process.
        starter = connect(session.home.path)
        starter.status()
        if session.home.settings.background:
            starter.close()


class LogIn(UiMessage):
    """Log the session in to a home that has a password."""

    user: Text
    password: Text

    def __repr__(self) -> str:
        return f"LogIn({self.user!r})"

    def handle(self, context: UiContext) -> None:
        context.session.login(self.user, self.password)


def _serialize_plan(plan: requests.BackfillPlan) -> Row:
    return {
        "runs": plan.runs[:1],
        "count": len(plan.planned),
        "planned": [
            {"name": name, "date": day, "slot": slot and to_datetime(slot, plan.timezone)}
            for name, day, slot in map(astuple, plan.planned[:_MAX_PREVIEW_RUNS])
        ],
        "released": plan.released,
        "timezone": plan.timezone,
        "warnings": plan.notices,
    }
