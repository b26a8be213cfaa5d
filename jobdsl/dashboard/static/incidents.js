// The "Needs attention" section: each incident, with the action that resolves it.
import { h } from "./dom.js";
import { editButton } from "./editor.js";
import { formatCount } from "./format.js";
import { badge, button, emptyState, jobLink, mutedText, runLink, runMarks, section } from "./components.js";
import { backfillButton, rerunButton, rerunStaleButton, runNowButton } from "./run_forms.js";

const COLLAPSED_ROW_COUNT = 10;
const MAX_LISTED_JOBS = 6;

export function renderIncidents(app, rows) {
  if (!rows) return null;
  const visibleRows = app.view.allIncidents ? rows : rows.filter((row) => !row.is_old).slice(0, COLLAPSED_ROW_COUNT);
  return section(
    "Needs attention",
    [
      rows.length > COLLAPSED_ROW_COUNT &&
        [...Map.groupBy(rows, (row) => row.outcome)].map(([outcome, group]) =>
          badge(outcome, `${outcome}: ${group.length}`),
        ),
      !app.data.incidents.is_complete && mutedText("Older ones are left out."),
      rows.length > visibleRows.length &&
        button(`Show all ${rows.length}`, () => app.updateView({ allIncidents: true })),
    ],
    visibleRows.length
      ? h(
          "ul",
          { class: "incidents" },
          visibleRows.map((row) => renderIncidentRow(app, row)),
        )
      : emptyState("Nothing is late, blocked or stale, and no failure of the last 7 days is unresolved."),
  );
}

function renderIncidentRow(app, row) {
  const cause = row.detail.split("\n")[0] || `It is ${row.status?.toLowerCase()}, past the time when it was due.`;
  return h(
    "li",
    { key: row.key },
    h(
      "span",
      { class: "bar subject" },
      badge(row.outcome),
      renderSubject(app, row),
      mutedText(row.outcome === "Missed" && row.first_date ? formatPeriod(row) : row.date),
      runMarks(row),
    ),
    h("span", { class: "cause" }, cause, h("span", { class: "muted impact" }, describeImpact(row))),
    renderAction(app, row),
  );
}

function renderSubject(app, { id, job, name }) {
  if (id) return h("b", {}, runLink(app, id, name));
  return job ? jobLink(app, job, name) : h("b", {}, name);
}

const formatPeriod = ({ first_date: first, last_date: last }) => (first === last ? first : `${first} to ${last}`);

function describeImpact(row) {
  const names = row.jobs.filter((name) => row.outcome === "Stale" || name !== row.name);
  const omittedCount = names.length - MAX_LISTED_JOBS;
  const listed = names.slice(0, MAX_LISTED_JOBS).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
  if (row.outcome === "Stale") return `${formatCount(row.count, "stale result")} of ${listed}, for ${formatPeriod(row)}.`;
  const sentences = [names.length > 0 && `Blocks ${listed}.`, row.count > 1 && `${formatCount(row.count, "run")} in all.`];
  return [...sentences, row.note].filter(Boolean).join(" ");
}

function renderAction(app, row) {
  const job = { key: row.job, name: row.name };
  const renderers = {
    rerun: () => rerunButton(app, row),
    backfill: () => backfillButton(app, row.job, row.name, row.last_date, row.first_date),
    trigger: () => runNowButton(app, job),
    stale: () => rerunStaleButton(app),
    edit: () => editButton(app, job),
  };
  return renderers[row.action]?.();
}
