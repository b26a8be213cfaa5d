// A plot of a job's numeric results over its runs.
import { h } from "./dom.js";
import { badge, button, mutedText, section } from "./components.js";

const formatValue = (point) => (point.stale ? `${point.text} (stale)` : point.text);

export function renderTrend(app) {
  // NaN and infinities have no `number`, and are not plotted.
  const points = app.data.trend?.filter((point) => point.number !== null);
  if (!(points?.length > 1) || (app.view.run && !app.data.content?.is_number)) return null;
  const sorted = points.toSorted((left, right) => left.number - right.number);
  const [lowest, highest] = [sorted[0], sorted.at(-1)];
  const span = highest.number - lowest.number;
  const x = (index) => (100 * index) / (points.length - 1);
  const y = (point) => (span ? (100 * (highest.number - point.number)) / span : 50);
  const renderDot = (point, index) => {
    const label = `${point.date}: ${formatValue(point)}`;
    return button("", () => app.openRun(point.id), {
      key: point.id,
      title: label,
      "data-status": point.stale ? "Stale" : null,
      "aria-label": label,
      "aria-current": point.id === app.view.run,
      tabindex: -1,
      style: { left: `${x(index)}%`, top: `${y(point)}%` },
    });
  };
  const staleCount = points.filter((point) => point.stale).length;
  const newest = app.data.trend.at(-1);
  const line = `M${points.map((point, index) => `${x(index)},${y(point)}`).join(" ")}`;
  return section(
    "Value over its runs",
    [
      staleCount > 0 && badge("Stale", `◇ ${staleCount} stale`),
      mutedText([`For ${newest.date}: `, h("b", {}, formatValue(newest))]),
    ],
    h(
      "div",
      { class: "trend" },
      h("div", { class: "scale muted" }, h("span", {}, highest.text), span > 0 && h("span", {}, lowest.text)),
      h(
        "div",
        { class: "plot" },
        h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, h("path", { d: line })),
        points.map(renderDot),
      ),
      h("div", { class: "dates muted" }, h("span", {}, points[0].date), h("span", {}, points.at(-1).date)),
    ),
  );
}
