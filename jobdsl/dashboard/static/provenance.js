// A run's Provenance tab: its code and inputs, and what changed since its baseline.
import { h } from "./dom.js";
import { definitionList, emptyState, runLink } from "./components.js";

// The last line of a truncated list.
const OMITTED_COUNT = /^and [\d,]+ more$/;

export function renderProvenance(app) {
  if (!app.data.content || !app.poller.isCurrent("content")) return emptyState("Loading…");
  const { fields, comparison } = app.data.content;
  const renderLine = (label, line) =>
    h("div", {}, label === "Runs read" && !OMITTED_COUNT.test(line) ? runLink(app, line) : line);
  const entries = Object.entries(fields).map(([label, lines]) => [label, lines.map((line) => renderLine(label, line))]);
  return h(
    "div",
    { key: "Provenance", class: "provenance", role: "region", "aria-label": "Provenance" },
    entries.length ? definitionList(Object.fromEntries(entries)) : emptyState("It has recorded no inputs."),
    comparison && [
      h("p", { class: "toolbar" }, "Changed since ", runLink(app, comparison.baseline)),
      h("pre", { class: "output value", tabindex: 0 }, comparison.text),
    ],
  );
}
