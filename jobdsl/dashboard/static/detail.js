// The details, controls and tabs of one run.
import { h } from "./dom.js";
import { DAY, differsFromLocalTime, formatTimestamp, formatParameters, formatRunTime } from "./format.js";
import {
  actionButton,
  badge,
  banner,
  button,
  selectBox,
  definitionList,
  jobLink,
  mutedText,
  runLink,
  runMarks,
  detailsPanel,
} from "./components.js";
import { FIXED, LIVE, UNTIL_CHANGED } from "./poller.js";
import { renderProvenance } from "./provenance.js";
import { rerunButton, rerunStaleButton } from "./run_forms.js";
import { renderAttachment, renderTabContent } from "./results.js";

const PRIORITIES = Array.from({ length: 9 }, (_, priority) => [priority, `Priority ${priority}`]);

// The default tab is the result for a run that has ended, and the log for any other.
function getTabs(run) {
  const results = [run.has_notebook && "Notebook", run.has_value && "Value", run.has_charts && "Charts"].filter(
    Boolean,
  );
  const isResultFirst = !run.active && (run.status === "Finished" || run.has_notebook);
  return { tabs: [...results, "Log", "Source", "Provenance"], first: (isResultFirst && results[0]) || "Log" };
}

function getSelectedTab({ view, data }) {
  const { tabs, first } = getTabs(data.run);
  return tabs.includes(view.tab) ? view.tab : first;
}

export function getRunQueries(app) {
  const { run, path, offset } = app.view;
  const detailsQuery = { run: [{ type: "RunDetails", run }, app.data.run?.active ? LIVE : UNTIL_CHANGED] };
  if (!app.data.run) return detailsQuery;
  const tab = getSelectedTab(app);
  // The notebook of an active run is fetched when its tab opens, and again when the run ends.
  const activeLifetime = tab === "Log" ? LIVE : DAY;
  const lifetime = app.data.run.active ? activeLifetime : FIXED;
  const query = { type: `Run${tab}`, run, ...(tab === "Value" && { path, offset }) };
  return {
    ...detailsQuery,
    content: [query, lifetime],
    ...(app.data.content?.is_number &&
      !path.length && { trend: [{ type: "Trend", name: app.data.run.name }, UNTIL_CHANGED] }),
  };
}

export function renderRunDetails(app) {
  const { run } = app.data;
  if (!run) return detailsPanel(app, "Run details", app.view.run);
  const tab = getSelectedTab(app);
  const renderTabButton = (name) =>
    button(name, () => app.updateView({ tab: name, path: [], offset: 0 }), { key: name, "aria-pressed": name === tab });
  return detailsPanel(
    app,
    "Run details",
    [run.id, badge(run.outcome), runMarks(run)],
    run.active
      ? !run.system && renderRunControls(app, run)
      : run.can_rerun && rerunButton(app, run, { class: "primary" }),
    renderRunFields(app, run),
    run.detail && renderErrorDetail(run),
    renderMarkBanner(app, run),
    h("div", { key: "tabs", class: "tabs" }, getTabs(run).tabs.map(renderTabButton)),
    tab === "Provenance" ? renderProvenance(app) : renderTabContent(app, tab),
  );
}

function renderMarkBanner(app, run) {
  if (run.ad_hoc) return banner("Ad hoc", `${run.note} It is not the result for ${run.date}.`, { key: "mark" });
  const content = [h("span", { class: "fill" }, run.note), rerunStaleButton(app)];
  return run.stale && banner("Stale", content, { key: "mark", class: "banner bar" });
}

// Shows the first line of the error, with the rest collapsed.
function renderErrorDetail(run) {
  const [first, ...rest] = run.detail.split("\n");
  const details =
    rest.length > 0 && h("details", {}, h("summary", {}, "The whole error"), h("pre", {}, rest.join("\n")));
  return h("div", { key: "reason", class: "banner", "data-status": run.outcome }, h("pre", {}, first), details);
}

function renderRunControls(app, run) {
  const actionLabel = run.status === "Running" ? "Pause" : "Resume";
  const createPriorityRequest = (priority) => ({ type: "SetPriority", run: run.id, priority: Number(priority) });
  // Show a pending priority until the response, which may cap or reject it, arrives.
  const [pendingPriority] = PRIORITIES.findLast(([priority]) => app.isPending(createPriorityRequest(priority))) ?? [];
  const cancelForm = {
    title: `Cancel ${run.id}?`,
    actionLabel: "Cancel the run",
    message: () => ({ type: "Cancel", run: run.id }),
    body: () =>
      h("p", {}, run.started ? "It is stopped where it is. What it has written stays." : "It will not start."),
  };
  return [
    run.status === "Queued"
      ? selectBox("Priority", PRIORITIES, pendingPriority ?? run.priority, (priority) =>
          app.runAction(createPriorityRequest(priority)),
        )
      : actionButton(app, actionLabel, { type: actionLabel, run: run.id }),
    button("Cancel", () => app.openDialog(cancelForm), { key: "cancel" }),
  ];
}

// The log's timestamps are in the job's time zone, so these times are too.
function renderRunFields(app, run) {
  const isOtherTimezone = differsFromLocalTime(run.timezone, run.received);
  const renderTime = (time) =>
    time && [
      formatTimestamp(time, app.now, run.timezone),
      isOtherTimezone && mutedText(` (${formatTimestamp(time, app.now)} your time)`),
    ];
  const renderRelatedRuns = (rows) =>
    rows.map(({ name, id, outcome }) =>
      h("div", {}, id ? runLink(app, id, name) : jobLink(app, name, name), " ", badge(outcome)),
    );
  return definitionList({
    Job: run.job && jobLink(app, run.job, run.name),
    Date: run.date,
    [run.slot ? "Slot" : "Received"]: renderTime(run.slot ?? run.received),
    Due: renderTime(run.due),
    Started: renderTime(run.started),
    [run.active ? "So far" : "Took"]: formatRunTime(run, app.now),
    "Peak memory": run.usage.memory,
    "CPU time": run.usage.cpu,
    "Zone of times and log": isOtherTimezone && run.timezone,
    Owner: run.owner,
    Priority: String(run.priority),
    Attempt: run.attempt > 1 && run.attempt,
    Parameters: formatParameters(run.parameters),
    Files: run.files.map((file) => h("div", {}, file)),
    Attachments: run.attachments.map((attachment) => renderAttachment(app, run, attachment)),
    "Blocked by": renderRelatedRuns(run.blocked_by),
    Blocks: renderRelatedRuns(run.blocks),
    "Run again as": renderRelatedRuns(run.replaced_by),
  });
}
