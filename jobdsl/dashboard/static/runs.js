// The paginated run history.
import { h } from "./dom.js";
import { formatTimestamp, formatRunTime } from "./format.js";
import { badge, selectBox, dateInput, emptyState, pager, runLink, runMarks } from "./components.js";
import { searchBox, section, table } from "./components.js";

const STATE_FILTERS = [
  ["", "Any state"],
  ["Queued Running Pausing Paused", "Active"],
  ["Running Pausing", "Running"],
  ..."Queued Paused Finished Stale Error Cancelled Aborted Skipped Missed".split(" ").map((state) => [state, state]),
];

export function renderRunList(app) {
  const { runs } = app.data;
  if (!runs) return null;
  const { search, states, day, runPages } = app.view;
  const headings = ["Run", "State", "Date", "Started", "Took", "Detail"];
  return section(
    "Runs",
    [
      searchBox("Find a run", search, (text) => app.filterRuns({ search: text })),
      selectBox("State", STATE_FILTERS, states, (selected) => app.filterRuns({ states: selected })),
      dateInput("Run date", day, (selected) => app.filterRuns({ day: selected })),
    ],
    runs.rows.length
      ? table(
          headings,
          runs.rows.map((run) => renderRunRow(app, run)),
          { class: "scroller stacking runs" },
        )
      : emptyState(search || states || day ? "No run matches." : "No runs yet."),
    pager(runPages, runs.next, (pages) => app.updateView({ runPages: pages })),
  );
}

function renderRunRow(app, run) {
  const lines = [run.detail.split("\n")[0], run.note].filter(Boolean);
  return h(
    "tr",
    { key: run.id },
    h("td", {}, runLink(app, run.id)),
    h("td", {}, badge(run.outcome), runMarks(run)),
    h("td", {}, run.date),
    h("td", { class: "optional" }, formatTimestamp(run.started, app.now)),
    h("td", { class: "optional" }, formatRunTime(run, app.now)),
    h("td", { class: "rest muted" }, lines.map((line) => h("span", { class: "cause" }, line))),
  );
}
