// The forms that start runs: run now, re-run and backfill. Each previews what will run.
import { checkbox, getCurrentPreview, field, renderPreview } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, formatParameters, addDays, formatSlot } from "./format.js";
import { banner, button } from "./components.js";
import { getSuggestionQuery, renderParameterField } from "./parameter_field.js";
import { LIVE, UNTIL_CHANGED } from "./poller.js";

const BACKFILL_DAYS = 7;
// With this limit, a date input accepts only four digits for the year.
const LATEST_DATE = "9999-12-31";

export function runNowButton(app, job) {
  const open = () => app.openDialog(createTriggerForm(`Run ${job.name} now`, "Run", job.key));
  return button("Run now", open, { "aria-label": `Run now: ${job.name}` });
}

export function rerunButton(app, run, props) {
  const title = `Re-run ${run.name} for ${run.date}`;
  // A manually triggered run may have no slot, and an edit may have removed the slot of its date.
  const runOnce = () =>
    app.openDialog(createTriggerForm(title, "Re-run", run.job, run), {
      parameters: run.text_parameters,
    });
  const open = () => {
    const fields = { downstream: true, allSlots: run.outcome === "Finished", force: Boolean(run.ignores_date) };
    if (run.ad_hoc) app.openDialog(createAdHocForm(title, run), { downstream: false });
    else if (run.has_occurrence) app.openDialog(createRerunForm(title, run, runOnce), fields);
    else runOnce();
  };
  return button("Re-run this day", open, { "aria-label": `Re-run this day: ${run.name}, ${run.date}`, ...props });
}

export function rerunStaleButton(app, props) {
  const form = createSlotsForm("Re-run stale results", "Re-run", () => ({ type: "RerunStaleResults" }), () => null);
  return button("Re-run stale results", () => app.openDialog(form), props);
}

export function backfillButton(app, key, name, last, first = addDays(last, 1 - BACKFILL_DAYS)) {
  return button("Backfill", () => app.openDialog(createBackfillForm(key, name), { first, last, downstream: true }));
}

// `run` is the earlier run, if this repeats its date.
function createTriggerForm(title, actionLabel, job, run) {
  const day = run?.date ?? null;
  const previousParameters = run?.parameters ?? {};
  const request = { type: "RunNow", job, is_repair: Boolean(run) && run.status !== "Finished" };
  const findOtherIncident = (app, preview) =>
    (app.data.incidents?.rows ?? []).find((row) => row.job === job && row.action === "rerun" && !row.ad_hoc && row.date !== preview.day);
  const createPreviewRenderer = (app) => (preview) => {
    const otherIncident = !day && findOtherIncident(app, preview);
    return [
      h("p", {}, "It runs for ", h("b", {}, preview.day), day ? "." : `, today's date in ${preview.timezone}.`),
      preview.dependents.length > 0 && h("p", {}, `Followed by ${preview.dependents.join(", ")}, unless it is ad hoc.`),
      otherIncident && [
        banner("Missed", `That does not resolve ${otherIncident.date}, which needs attention.`),
        rerunButton(app, otherIncident),
      ],
    ];
  };
  const formatHelp = (preview) => {
    const [defaults, previous] = [preview.parameters, previousParameters].map(formatParameters);
    const hints = [
      defaults && `The job has ${defaults}.`,
      previous && previous !== defaults && `The earlier run had ${previous}.`,
    ];
    return ["One NAME=VALUE on each line, for this run only. Other values than the job's make it ad hoc.", ...hints.filter(Boolean)].join(" ");
  };
  return {
    title,
    actionLabel,
    onSuccess: openFirstRun,
    // Polled continuously, because the date may change while the form is open.
    getQueries: () => ({ dialogPreview: [{ ...request, day, preview: true }, LIVE], ...getSuggestionQuery({ job }) }),
    body: (app, { parameters = "" }) => [
      renderPreview(app, createPreviewRenderer(app)),
      app.data.dialogPreview?.takes_parameters &&
        renderParameterField(app, parameters, formatHelp(app.data.dialogPreview)),
    ],
    message(app, { parameters = "" }) {
      const preview = getCurrentPreview(app);
      return preview && { ...request, day: preview.day, parameters: preview.takes_parameters ? parameters : "" };
    },
  };
}

function createRerunForm(title, run, runOnce) {
  const createRequest = ({ downstream, allSlots, force }) => ({
    type: "RerunDay",
    job: run.job,
    day: run.date,
    downstream,
    force,
    all_slots: allSlots,
  });
  return createSlotsForm(title, "Re-run", createRequest, (app) => [
    renderDownstreamCheckbox(app),
    app.data.dialogPreview?.has_choice && checkbox(app, "allSlots", "Also run the slots that succeeded"),
    renderForceCheckbox(app),
    app.poller.errors.dialogPreview && button(`Run it once for ${run.date}`, runOnce),
  ]);
}

function createAdHocForm(title, run) {
  const createRequest = ({ downstream }) => ({ type: "RerunAdHoc", run: run.id, downstream });
  return createSlotsForm(title, "Re-run", createRequest, renderDownstreamCheckbox);
}

function createBackfillForm(job, name) {
  const isValidDate = (text) => text?.length === LATEST_DATE.length;
  const createRequest = ({ first, last, downstream, force }) =>
    isValidDate(first) && isValidDate(last) && { type: "BackfillJob", job, first, last, downstream, force };
  return createSlotsForm(`Backfill ${name}`, "Backfill", createRequest, (app) => [
    h(
      "div",
      { class: "pair" },
      field(app, "first", "From", { type: "date", max: LATEST_DATE }),
      field(app, "last", "Until", { type: "date", max: LATEST_DATE }),
    ),
    renderDownstreamCheckbox(app),
    renderForceCheckbox(app),
    !createRequest(app.dialog.fields) && h("p", { class: "problem" }, "Enter both dates, with four digits for the year."),
  ]);
}

function createSlotsForm(title, actionLabel, createRequest, renderControls) {
  const message = (fields, preview) => createRequest(fields) && { ...createRequest(fields), preview };
  return {
    title,
    actionLabel,
    onSuccess: openFirstRun,
    // A slot may succeed while the form is open.
    getQueries: (app, fields) => createRequest(fields) && { dialogPreview: [message(fields, true), UNTIL_CHANGED] },
    body: (app, fields) => [renderControls(app), createRequest(fields) && renderPreview(app, renderPlan)],
    message: (app, fields) => (getCurrentPreview(app)?.count ? message(fields, false) : null),
  };
}

function renderPlan({ count, planned, released, timezone, warnings }) {
  const renderRun = ({ name, date, slot }) => {
    const slotText = slot && formatSlot(slot, timezone);
    const time = slot?.startsWith(date) ? slotText.split(" ").at(-1) : slotText;
    return h("li", {}, h("b", {}, name), ` for ${date}`, time && ` (${time})`);
  };
  const omittedCount = count - planned.length;
  return [
    h("p", {}, count ? `${formatCount(count, "run")} will start (slots in ${timezone}):` : "No slot is left to run."),
    h("ul", { class: "slots" }, planned.map(renderRun), omittedCount > 0 && h("li", {}, `and ${omittedCount} more`)),
    released.length > 0 && h("p", {}, `These waiting runs then continue: ${released.join(", ")}.`),
    warnings.map((warning) => banner("Missed", warning)),
  ];
}

export const renderSlotList = ({ slots, timezone }) =>
  h(
    "ul",
    { class: "slots" },
    slots.map((slot) => h("li", {}, formatSlot(slot, timezone))),
  );

const renderDownstreamCheckbox = (app) => checkbox(app, "downstream", "Also run the jobs that follow it");

const renderForceCheckbox = (app) => checkbox(app, "force", "Continue even if the job never reads its date");

const openFirstRun = (app, { runs }) =>
  runs.length ? app.openRun(runs[0]) : app.showAlert("Idle", "Nothing was left to run.");
