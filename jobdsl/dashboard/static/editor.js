// The form that schedules a file or edits a job, with a live preview of the next slots.
import { field, renderPreview } from "./dialog.js";
import { h } from "./dom.js";
import { BROWSER_TIMEZONE, formatCount } from "./format.js";
import { banner, button } from "./components.js";
import { getSuggestionQuery, renderParameterField } from "./parameter_field.js";
import { FIXED } from "./poller.js";
import { renderSlotList } from "./run_forms.js";

const BODY_OPTIONS = ["file", "command"];
const TRIGGER_OPTIONS = ["at", "on", "every", "between", "cron", "calendar", "timezone", "after"];
const COMMON_OPTIONS = ["alert", "email", "retries"];

// Default to the browser's time zone, since the server's is often UTC.
export const scheduleButton = (app) =>
  button("Schedule a notebook", () => app.openDialog(scheduleForm, { timezone: BROWSER_TIMEZONE, file: app.notebookPath }), {
    class: "primary",
  });

export const editButton = (app, job) => button("Edit", () => app.openDialog(createEditForm(job)));

const scheduleForm = {
  title: "Schedule a notebook or file",
  actionLabel: "Schedule",
  onSuccess: openSavedJob,
  getQueries: (app, { file = "" }) => ({
    dialogFiles: [{ type: "PathCompletions", prefix: file }, FIXED],
    ...getSuggestionQuery({ file }),
    ...getOptionQueries(app, "", (preview) => createScheduleRequest(app, preview)),
  }),
  // Enter must not create a job that never runs because its schedule has not been entered yet.
  isReadyOnEnter: ({ dialog: { fields } }, input) =>
    !["File", "Name"].includes(input.ariaLabel) && Boolean(fields.at || fields.every || fields.cron || fields.after),
  body: (app, { file = "" }) => [
    h(
      "div",
      { class: "pair" },
      field(app, "file", "File", { list: "jobdsl-files", help: ".ipynb, .py, .dos or .sh. Each run reads the saved file." }),
      field(app, "name", "Name", { placeholder: file.replace(/^.*\/|\.\w+$/g, "") }),
    ),
    h(
      "datalist",
      { id: "jobdsl-files" },
      (app.data.dialogFiles ?? []).map((value) => h("option", { value })),
    ),
    renderOptionFields(app),
  ],
  message: (app, { file, command }) =>
    (file || command) && getFormOptions(app) && !hasPreviewError(app) ? createScheduleRequest(app, false) : null,
};

function createScheduleRequest(app, preview) {
  const { file = "", command, name } = app.dialog.fields;
  const fields = collectOptionValues(app, () => true);
  return file || command ? { type: "ScheduleFile", file, name, fields, preview } : { type: "NextSlots", fields };
}

function createEditForm(job) {
  const createRequest = (app, preview) => ({
    type: "EditJob",
    job: job.key,
    fields: collectOptionValues(app, (option) => getSubmittedValue(app, option) !== option.value),
    original_parameters: getFormOptions(app)?.find(({ name }) => name === "parameters").value,
    preview,
  });
  return {
    title: `Edit ${job.name}`,
    actionLabel: "Save",
    onSuccess: openSavedJob,
    getQueries: (app, { file }) => ({
      ...getSuggestionQuery({ job: job.key, file }),
      ...getOptionQueries(app, job.key, (preview) => createRequest(app, preview)),
    }),
    body: renderOptionFields,
    message(app) {
      const request = createRequest(app, false);
      return Object.keys(request.fields).length && !hasPreviewError(app) ? request : null;
    },
  };
}

// Keeps the values that the form was opened with, so that only the user's own changes are sent.
const getFormOptions = (app) => (app.dialog.options ??= app.data.dialogOptions);

const getOptionValue = (app, option) => app.dialog.fields[option.name] ?? option.value;

function getSubmittedValue(app, option) {
  const value = getOptionValue(app, option);
  return option.name === "timezone" ? value.trim() || BROWSER_TIMEZONE : value;
}

function collectOptionValues(app, predicate) {
  const options = (getFormOptions(app) ?? []).filter(predicate);
  return Object.fromEntries(options.map((option) => [option.name, getSubmittedValue(app, option)]));
}

// The preview is the request that saves the form, with `preview` set, so that both have one validation.
const getOptionQueries = (app, job, createRequest) => ({
  dialogOptions: [{ type: "FormFields", job }, FIXED],
  ...(getFormOptions(app) && { dialogPreview: [createRequest(true), FIXED] }),
});

const hasPreviewError = (app) => app.poller.isCurrent("dialogPreview") && Boolean(app.poller.errors.dialogPreview);

function renderOptionFields(app) {
  const options = getFormOptions(app);
  if (!options) return h("p", { class: "muted" }, app.poller.errors.dialogOptions ?? "Loading…");
  const renderGrid = (selected) =>
    h(
      "div",
      { class: "pair" },
      selected.map((option) => renderOptionField(app, option)),
    );
  const selectOptions = (names) => names.flatMap((name) => options.filter((option) => option.name === name));
  const others = options.filter(({ name }) => ![...BODY_OPTIONS, "parameters", ...TRIGGER_OPTIONS, ...COMMON_OPTIONS].includes(name));
  return [
    selectOptions(BODY_OPTIONS).map((option) => renderOptionField(app, option)),
    renderGrid(selectOptions(TRIGGER_OPTIONS)),
    renderPreview(app, (preview) => [
      h("p", {}, `It runs ${preview.description}${preview.timezone ? ` (${preview.timezone})` : ""}.`),
      renderSlotList(preview),
      preview.remaining_count != null && h("p", {}, `It stops after ${formatCount(preview.remaining_count, "more slot")}.`),
      preview.warnings.map((warning) => banner("Missed", warning)),
    ]),
    selectOptions(["parameters"]).map((option) => renderParameterField(app, getOptionValue(app, option), option.help)),
    renderGrid(selectOptions(COMMON_OPTIONS)),
    h("details", {}, h("summary", {}, "More options"), renderGrid(others)),
  ];
}

function renderOptionField(app, option) {
  const { name, help, choices, is_multiline: isMultiline } = option;
  const label = name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
  const children = ["", ...choices].map((value) => h("option", { value }, value || "default"));
  const controlProps = choices.length ? { tag: "select", children } : isMultiline && { tag: "textarea", rows: 2 };
  const value = getOptionValue(app, option);
  return field(app, name, label, { help, value, placeholder: name === "timezone" && BROWSER_TIMEZONE, ...controlProps });
}

function openSavedJob(app, { job, warnings }) {
  if (app.view.job !== job) app.openJob(job);
  app.showAlert("Running", warnings.join("\n"));
}
