// The Parameters box, which grows with its text and offers the body's own parameters.
import { field, setField } from "./dialog.js";
import { h } from "./dom.js";
import { button } from "./components.js";
import { FIXED } from "./poller.js";

const MIN_PARAMETER_ROWS = 4;
const MAX_PARAMETER_ROWS = 14;
const PARAMETER_ROW_LENGTH = 40;
const MAX_SUGGESTION_LENGTH = 40;

// `body` is {job} or {file}.
export const getSuggestionQuery = (body) => ({ dialogParameters: [{ type: "BodyParameters", ...body }, FIXED] });

export function renderParameterField(app, text, help) {
  const lines = text.split("\n");
  const names = lines.map((line) => line.split("=")[0].trim());
  const rowCount = lines.reduce((count, line) => count + Math.floor(line.length / PARAMETER_ROW_LENGTH) + 1, 1);
  const rows = Math.min(Math.max(rowCount, MIN_PARAMETER_ROWS), MAX_PARAMETER_ROWS);
  const renderSuggestion = ({ name, default: value }) => {
    const line = `${name}=${value}`;
    const label = line.length > MAX_SUGGESTION_LENGTH ? `${line.slice(0, MAX_SUGGESTION_LENGTH)}…` : line;
    const addLine = (event) => {
      const textarea = event.target.closest(".parameters").querySelector("textarea");
      setField(app, "parameters", [text.trimEnd(), line].filter(Boolean).join("\n"));
      textarea.focus();
    };
    return button(label, addLine, { key: name, "aria-label": `Add the parameter ${name}` });
  };
  const suggestions = (app.data.dialogParameters ?? []).filter(({ name }) => !names.includes(name));
  return h(
    "div",
    { key: "parameters", class: "parameters" },
    field(app, "parameters", "Parameters", { tag: "textarea", rows, value: text, help }),
    suggestions.length > 0 &&
      h("div", { class: "suggestions" }, h("small", { class: "muted" }, "Defaults:"), suggestions.map(renderSuggestion)),
  );
}
