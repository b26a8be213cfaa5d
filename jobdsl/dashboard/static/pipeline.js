// A pipeline as a graph, coloured by one day's outcomes.
import { h } from "./dom.js";
import { addDays } from "./format.js";
import { button, selectBox, dateInput, mutedText, section, stepButton } from "./components.js";

export function renderPipeline(app) {
  const { pipeline } = app.data;
  if (!pipeline?.nodes.length) return null;
  const { nodes, day, pipelines, omitted_count: omittedCount } = pipeline;
  const selectedDay = app.view.pipelineDay || day;
  const renderStepButton = (text, label, days) =>
    stepButton(text, true, () => app.updateView({ pipelineDay: addDays(selectedDay, days) }), { "aria-label": label });
  const onSelect = (name) => app.updateView({ pipeline: name, pipelineDay: "" });
  return section(
    "Pipeline",
    [
      omittedCount > 0 && mutedText(`${omittedCount} more jobs are not shown.`),
      !app.view.job &&
        pipelines.length > 1 &&
        selectBox(
          "Pipeline of",
          pipelines.map((name) => [name, name]),
          nodes[0].name,
          onSelect,
        ),
      h(
        "span",
        { class: "bar" },
        renderStepButton("‹", "The day before", -1),
        dateInput("Pipeline date", selectedDay, (selected) => selected && app.updateView({ pipelineDay: selected })),
        renderStepButton("›", "The day after", 1),
      ),
    ],
    h("div", { class: "scroller" }, renderGraph(app, nodes)),
  );
}

// Stages run left to right, or downwards on a narrow screen. Positions are percentages along and across that direction.
function renderGraph(app, nodes) {
  const stages = Map.groupBy(nodes, (node) => node.stage);
  const positions = new Map();
  const stageByName = new Map(nodes.map((node) => [node.name, node.stage]));
  const getBarycenter = (node) => {
    const upstreams = node.after.filter(({ name }) => stageByName.get(name) < node.stage);
    return upstreams.reduce((sum, { name }) => sum + positions.get(name).across, 0) / (upstreams.length || 1);
  };
  for (let stage = 0; stage < stages.size; stage++) {
    // Sort each stage by the mean position of its upstream jobs, to reduce edge crossings.
    stages
      .get(stage)
      .toSorted((left, right) => getBarycenter(left) - getBarycenter(right))
      .forEach((node, index, all) => {
        const [along, across] = [(stage + 0.5) / stages.size, (index + 0.5) / all.length];
        positions.set(node.name, { along: 100 * along, across: 100 * across, stage, outcome: node.outcome });
      });
  }
  const edges = nodes.flatMap((node) =>
    node.after
      .filter(({ name }) => name !== node.name && positions.has(name))
      .map(({ name, selector }) => [positions.get(name), positions.get(node.name), selector]),
  );
  const renderEdges = (direction, formatPoint) =>
    h(
      "svg",
      { class: direction, viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
      edges.map(([from, to, selector]) => {
        // The upstream node's outcome is for this date, which says nothing about the other dates that are selected.
        const isSameDate = ["", "date"].includes(selector);
        const style = isSameDate ? { "data-status": from.outcome } : { "data-status": "", class: "dashed" };
        return h("path", { d: computeEdgePath(from, to, formatPoint), ...style });
      }),
    );
  const nameLength = Math.max(...nodes.map((node) => node.name.length));
  const selectorLength = Math.max(...nodes.map((node) => formatSelectors(node.after).length));
  const breadth = Math.max(...[...stages.values()].map((stage) => stage.length));
  return h(
    "div",
    {
      class: breadth > Math.max(stages.size, 3) ? "graph" : "graph turns",
      style: { "--stages": stages.size, "--breadth": breadth, "--name-length": nameLength, "--selector-length": selectorLength },
    },
    renderEdges("across", (along, across) => `${along},${across}`),
    renderEdges("down", (along, across) => `${across},${along}`),
    nodes.map((node) => renderGraphNode(app, node, positions.get(node.name))),
  );
}

const formatSelectors = (after) => after.flatMap(({ entry, selector }) => (selector ? [entry] : [])).join(", ");

// An edge that skips a stage or leads backwards is an arc, so that it does not appear to pass through another job.
function computeEdgePath(from, to, formatPoint) {
  const middle = (from.along + to.along) / 2;
  const arcOffset = to.stage - from.stage !== 1 ? Math.max(Math.min(from.across, to.across) - 55, -8) : null;
  const [first, second] = [from, to].map((end) =>
    arcOffset === null ? formatPoint(middle, end.across) : formatPoint(end.along, arcOffset),
  );
  return `M${formatPoint(from.along, from.across)} C${first} ${second} ${formatPoint(to.along, to.across)}`;
}

function renderGraphNode(app, { name, id, outcome, after, exists }, { along, across }) {
  // Another user's job is visible only to a user who may manage jobs.
  const missingText = app.data.health.may_manage ? "No such job" : "Not among your jobs";
  const state = exists ? outcome : missingText;
  const label = `${name}: ${state}${after.length ? `, after ${after.map(({ entry }) => entry).join(", ")}` : ""}`;
  const open = () => (id ? app.openRun(id) : exists && app.openJob(name));
  const selectors = formatSelectors(after);
  return button([h("b", {}, name), h("span", {}, state), selectors && h("small", { class: "muted" }, selectors)], open, {
    key: name,
    class: "node",
    "data-status": outcome,
    title: label,
    "aria-label": label,
    style: { "--along": `${along}%`, "--across": `${across}%` },
  });
}
