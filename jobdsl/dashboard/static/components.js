// Components shared by the sections.
import { h } from "./dom.js";

export const button = (text, onclick, props) => h("button", { type: "button", onclick, ...props }, text);

export const link = (text, onclick, props) => button(text, onclick, { class: "link", title: text, ...props });

export const badge = (status, text = status) => h("span", { class: "badge", "data-status": status }, text);

// The badges that show that the result of `run` is not its date's valid one.
export const runMarks = (run) => [run.ad_hoc && badge("Ad hoc"), Boolean(run.stale) && badge("Stale")];

export const mutedText = (text) => h("span", { class: "muted" }, text);

export const emptyState = (text) => h("p", { class: "empty" }, text);

export const banner = (status, content, props) => h("p", { class: "banner", "data-status": status, ...props }, content);

export const runLink = (app, id, text = id) => link(text, () => app.openRun(id), { "data-opens": `run ${id}` });

export const jobLink = (app, key, name) =>
  link(name, () => app.openJob(key), { class: "link name", "data-opens": `job ${key}` });

// A button that sends `message`. It is busy and ignores clicks until the page shows the response.
export function actionButton(app, text, message, { onSuccess, ...props } = {}) {
  const isPending = app.isPending(message);
  const state = { "aria-busy": isPending, "aria-disabled": isPending };
  return button(text, () => app.runAction(message, onSuccess), { ...state, ...props });
}

export function section(title, tools, ...content) {
  const heading = h("div", { class: "bar" }, h("h2", {}, title), tools);
  return h("section", { key: title, "aria-label": title, tabindex: -1 }, heading, content);
}

export function table(headings, rows, props) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  return h("div", { class: "scroller", ...props }, h("table", {}, head, h("tbody", {}, rows)));
}

export function definitionList(fields) {
  const entries = Object.entries(fields).filter(([, value]) => value && value.length !== 0);
  return h(
    "dl",
    {},
    entries.map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))),
  );
}

export function selectBox(label, options, value, onSelect, props) {
  const onchange = (event) => onSelect(event.target.value);
  const items = options.map(([optionValue, text]) => h("option", { value: String(optionValue) }, text));
  return h("select", { "aria-label": label, value: String(value), onchange, ...props }, items);
}

export function searchBox(label, value, onSearch) {
  const oninput = (event) => onSearch(event.target.value);
  return h("input", { type: "search", "aria-label": label, placeholder: label, maxlength: 200, value, oninput });
}

// A partly entered date, as after Backspace, is reported as empty. A year that is still being typed is not reported.
export function dateInput(label, value, onSelect) {
  const oninput = ({ target }) => {
    if (!(target.validity.rangeUnderflow || target.validity.rangeOverflow)) onSelect(target.value);
  };
  return h("input", { key: label, type: "date", "aria-label": label, min: "1000-01-01", max: "8999-12-31", value, oninput });
}

// The buttons are never `disabled`, which would drop the focus.
export function stepButton(text, isEnabled, onStep, props) {
  return button(text, () => isEnabled && onStep(), { "aria-disabled": !isEnabled, "data-repeats": "", ...props });
}

// `pageStarts` holds the cursor of each page visited so far.
export function pager(pageStarts, next, onPageChange) {
  if (!pageStarts.length && next == null) return null;
  return h(
    "div",
    { class: "bar pager" },
    mutedText(`Page ${pageStarts.length + 1}`),
    stepButton("Previous", pageStarts.length > 0, () => onPageChange(pageStarts.slice(0, -1))),
    stepButton("Next", next != null && next !== pageStarts.at(-1), () => onPageChange([...pageStarts, next])),
  );
}

// The first section of a job's or a run's screen.
export function detailsPanel(app, label, title, controls, ...content) {
  const onkeydown = (event) => void (event.key === "Escape" && app.back());
  const back = button("←", () => app.back(), { "aria-label": "Back", title: "Back" });
  const heading = h(
    "div",
    { class: "bar" },
    back,
    h("h2", { class: "bar" }, title),
    h("div", { class: "bar" }, controls),
  );
  return h("section", { key: label, class: "detail", "aria-label": label, tabindex: -1, onkeydown }, heading, content);
}
