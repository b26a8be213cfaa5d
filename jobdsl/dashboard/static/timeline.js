// Runs along a time axis.
import { h } from "./dom.js";
import { DAY, HOUR, MINUTE, formatDay, formatDuration, formatMinute, formatTimestamp } from "./format.js";
import { selectBox, emptyState, mutedText, section } from "./components.js";

const RANGES = new Map([
  [1, { text: "Last hour", step: 10 * MINUTE }],
  [6, { text: "Last 6 hours", step: HOUR }],
  [24, { text: "Last 24 hours", step: 3 * HOUR }],
  [168, { text: "Last 7 days", step: DAY }],
]);

export function renderTimeline(app) {
  const { timeline } = app.data;
  if (!timeline) return null;
  const { since, until, lanes, omitted_lane_count: omittedCount } = timeline;
  const toPercent = (time) => `${(100 * Math.max(0, time - since)) / (until - since)}%`;
  const ticks = computeTicks(since, until, RANGES.get(Math.round((until - since) / HOUR))?.step ?? DAY);
  const renderTrack = (...marks) => h("div", { class: "track" }, marks);
  const renderLane = ({ name, marks, complete_since: completeSince }) =>
    h(
      "div",
      { key: name, class: "lane" },
      h("span", {}, name),
      renderTrack(
        completeSince > since &&
          h("span", { key: "unknown", class: "unknown", style: { width: toPercent(completeSince) } }),
        ticks.map((tick) => h("span", { class: "rule", style: { left: toPercent(tick) } })),
        marks.map((mark) => renderRunMark(app, mark, toPercent)),
      ),
    );
  // A narrow screen has room for every third label.
  const renderLabel = (tick, index) =>
    h("span", { class: index % 3 === 1 ? null : "optional", style: { left: toPercent(tick) } }, formatTick(tick));
  const labels = ticks.map(renderLabel);
  const ranges = [...RANGES].map(([hours, { text }]) => [hours, text]);
  return section(
    "Timeline",
    [
      lanes.some((candidate) => candidate.complete_since > since) && mutedText("Hatched: too many runs to show."),
      omittedCount > 0 && mutedText(`${omittedCount} more names are not shown.`),
      selectBox("Time range", ranges, app.view.hours, (hours) => app.updateView({ hours: Number(hours) })),
    ],
    lanes.length
      ? h(
          "div",
          { class: "timeline" },
          lanes.map(renderLane),
          h("div", { class: "lane axis" }, h("span"), renderTrack(labels)),
        )
      : emptyState("No runs in this time."),
  );
}

// Marks are a shortcut for mouse users. The run list gives keyboard access to the same runs.
function renderRunMark(app, { id, status, start, end, count }, toPercent) {
  const others = count > 1 ? ` (and ${count - 1} more)` : "";
  return h("i", {
    key: id,
    "data-status": status,
    title: `${id}${others}: ${status}, ${formatTimestamp(start, app.now)}, ${formatDuration(end - start)}`,
    style: { left: `min(${toPercent(start)}, 100% - 4px)`, width: `calc(${toPercent(end)} - ${toPercent(start)})` },
    onclick: () => app.openRun(id),
  });
}

// Stepping in local time keeps ticks on round times across daylight saving transitions.
function computeTicks(since, until, step) {
  const ticks = [];
  for (let minutes = 0; ; minutes += step / MINUTE) {
    const tick = new Date(since).setHours(0, minutes, 0, 0);
    if (tick > until) return ticks;
    if (tick >= since) ticks.push(tick);
  }
}

const formatTick = (tick) => (formatMinute(tick) === "00:00" ? formatDay(tick) : formatMinute(tick));
