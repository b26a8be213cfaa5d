// The list of jobs, and one job with its controls.
import { h } from "./dom.js";
import { editButton, scheduleButton } from "./editor.js";
import {
  formatCount,
  differsFromLocalTime,
  formatTimestamp,
  formatParameters,
  formatSlot,
  formatTimeUntil,
} from "./format.js";
import {
  actionButton,
  badge,
  banner,
  button,
  emptyState,
  definitionList,
  jobLink,
  pager,
  mutedText,
} from "./components.js";
import { searchBox, section, detailsPanel, table } from "./components.js";
import { UNTIL_CHANGED } from "./poller.js";
import { backfillButton, runNowButton } from "./run_forms.js";

export function renderJobList(app) {
  const { jobs } = app.data;
  if (!jobs) return null;
  const { jobSearch, jobPages } = app.view;
  const headings = ["Job", "Schedule", "Next slot", "Recent runs", h("span", { class: "visually-hidden" }, "Actions")];
  return section(
    "Jobs",
    [
      jobs.total > jobs.rows.length && mutedText(formatCount(jobs.total, "job")),
      searchBox("Find a job", jobSearch, (text) => app.updateView({ jobSearch: text, jobPages: [] })),
      scheduleButton(app),
    ],
    jobs.rows.length
      ? table(
          headings,
          jobs.rows.map((job) => renderJobRow(app, job)),
          { class: "scroller stacking jobs" },
        )
      : emptyState(
          jobSearch ? "No job matches." : "No jobs yet. Schedule a notebook here, or a cell with %%scheduleJob.",
        ),
    pager(jobPages, jobs.next, (pages) => app.updateView({ jobPages: pages })),
  );
}

export function renderJobDetails(app) {
  const { job } = app.data;
  if (!job) return detailsPanel(app, "Job details", "");
  return detailsPanel(
    app,
    "Job details",
    [job.name, job.activity && badge(job.activity)],
    [
      job.runnable && job.has_slots && backfillButton(app, job.key, job.name, job.today),
      job.editable && editButton(app, job),
      renderJobControls(app, job),
      job.deletable && deleteButton(app, job),
    ],
    job.problem && banner("Error", job.problem),
    job.attention && banner(getAttentionStatus(job), job.attention),
    definitionList({
      Schedule: renderSchedule(app, job),
      Next: job.paused ? badge("Paused") : job.next_slots.map((slot) => h("div", {}, formatSlot(slot))),
      "Recent runs": renderRecentRuns(app, job),
      Description: job.description,
      Parameters: formatParameters(job.parameters),
      Options: Object.entries(job.options).map(([name, text]) => h("div", {}, `${name.replaceAll("_", " ")}: ${text}`)),
      File: job.file,
      Directory: job.directory,
      Owner: job.owner,
    }),
  );
}

function renderJobRow(app, job) {
  return h(
    "tr",
    { key: job.key },
    h("td", {}, jobLink(app, job.key, job.name), job.activity && badge(job.activity)),
    h(
      "td",
      { class: "wrapping" },
      renderSchedule(app, job),
      job.problem && h("div", { class: "problem" }, job.problem),
      job.attention && h("div", { class: "toned", "data-status": getAttentionStatus(job) }, job.attention),
    ),
    h("td", {}, renderNextSlot(job, app.now)),
    h("td", {}, renderRecentRuns(app, job)),
    h("td", { class: "actions" }, renderJobControls(app, job)),
  );
}

function getAttentionStatus(job) {
  if (job.failed_date_count) return "Error";
  return job.stale_date_count ? "Stale" : "Ad hoc";
}

function renderJobControls(app, job) {
  const [actionLabel, type] = job.paused ? ["Resume", "ResumeSchedule"] : ["Pause", "PauseSchedule"];
  const label = { key: "pause", "aria-label": `${actionLabel} schedule: ${job.name}` };
  return (
    job.runnable && [
      runNowButton(app, job),
      (job.paused || !job.system) && actionButton(app, actionLabel, { type, job: job.key }, label),
    ]
  );
}

function deleteButton(app, { key, name }) {
  const form = {
    title: `Delete ${name}?`,
    actionLabel: "Delete the job",
    message: () => ({ type: "DeleteJob", job: key }),
    getQueries: () => ({ dialogDependents: [{ type: "JobDependents", name }, UNTIL_CHANGED] }),
    body: ({ data: { dialogDependents: dependents = [] } }) => [
      h("p", {}, "It gets no more runs, and those that wait are cancelled. Its history stays."),
      dependents.length > 0 &&
        banner("Missed", `These jobs depend on it, and cannot run until they are edited: ${dependents.join(", ")}.`),
    ],
    onSuccess: () => app.open({}),
  };
  return button("Delete", () => app.openDialog(form));
}

const renderSchedule = (app, job) => [
  job.schedule,
  differsFromLocalTime(job.timezone, app.now) && mutedText(` ${job.timezone}`),
];

function renderNextSlot(job, now) {
  if (job.paused) return badge("Paused");
  if (!job.next_slot) return h("span", { class: "muted none" }, "–");
  const countdown = h("span", { class: "muted countdown" }, ` ${formatTimeUntil(job.next_slot, now)}`);
  return [formatTimestamp(job.next_slot, now).replace(/:00$/, ""), countdown];
}

// Only the newest mark is a tab stop. The run list gives keyboard access to the others.
function renderRecentRuns(app, job) {
  if (!job.recent.length) return mutedText("No runs yet");
  const renderMark = ({ id, outcome, date, ad_hoc: isAdHoc, stale }, index) => {
    const status = stale ? "Stale" : outcome;
    const label = `${id}: ${status}, ${date}${isAdHoc ? ", ad hoc" : ""}`;
    const tabindex = index === job.recent.length - 1 ? null : -1;
    const props = { key: id, title: label, "aria-label": label, tabindex, "data-opens": `run ${id}` };
    return button(h("i", { "data-status": status, class: isAdHoc ? "hollow" : null }), () => app.openRun(id), props);
  };
  return h("span", { class: "strip" }, job.recent.map(renderMark));
}
