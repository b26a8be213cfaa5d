// The three screens: the overview, one job and one run. Each defines its queries and its sections.
import { renderIncidents } from "./incidents.js";
import { getRunQueries, renderRunDetails } from "./detail.js";
import { renderJobDetails, renderJobList } from "./jobs.js";
import { renderPipeline } from "./pipeline.js";
import { LIVE, UNTIL_CHANGED } from "./poller.js";
import { renderRunList } from "./runs.js";
import { renderTimeline } from "./timeline.js";
import { renderTrend } from "./trend.js";

const overviewScreen = {
  getQueries: (app) => ({
    incidents: [{ type: "IncidentList" }, UNTIL_CHANGED],
    jobs: [{ type: "JobList", search: app.view.jobSearch, offset: app.view.jobPages.at(-1) ?? 0 }, UNTIL_CHANGED],
    ...(app.data.incidents && getPipelineQuery(app, app.data.incidents.rows, app.view.pipeline, false)),
    ...getHistoryQueries(app, ""),
  }),
  render: (app) => [
    renderIncidents(app, app.data.incidents?.rows),
    renderPipeline(app),
    renderJobList(app),
    renderTimeline(app),
    renderRunList(app),
  ],
};

const jobScreen = {
  getQueries(app) {
    const { job } = app.data;
    return {
      job: [{ type: "JobDetails", job: app.view.job }, UNTIL_CHANGED],
      incidents: [{ type: "IncidentList" }, UNTIL_CHANGED],
      ...(job && {
        trend: [{ type: "Trend", name: job.name }, UNTIL_CHANGED],
        ...getPipelineQuery(app, getJobIncidents(app), job.name, true),
        ...getHistoryQueries(app, job.name),
      }),
    };
  },
  render: (app) => [
    renderJobDetails(app),
    getJobIncidents(app).length > 0 && renderIncidents(app, getJobIncidents(app)),
    renderPipeline(app),
    renderTrend(app),
    renderTimeline(app),
    renderRunList(app),
  ],
};

const runScreen = { getQueries: getRunQueries, render: (app) => [renderRunDetails(app), renderTrend(app)] };

export function selectScreen(view) {
  if (view.run) return runScreen;
  return view.job ? jobScreen : overviewScreen;
}

const getJobIncidents = ({ data }) =>
  data.incidents?.rows.filter((row) => [row.name, ...row.jobs].includes(data.job?.name)) ?? [];

// Unless the user selects others, show the pipeline and date of the first incident.
function getPipelineQuery(app, incidents, selected, only) {
  const first = incidents.find((row) => row.pipeline && !row.is_old && (only || !selected || row.pipeline === selected));
  const day = app.view.pipelineDay || first?.first_date || first?.date || null;
  return { pipeline: [{ type: "Pipeline", name: selected || first?.name || "", day, only }, UNTIL_CHANGED] };
}

function getHistoryQueries(app, name) {
  const { hours, search, states, day, runPages } = app.view;
  const stale = states === "Stale";
  const filter = { name, search, stale, states: states && !stale ? states.split(" ") : [], day: day || null };
  return {
    runs: [{ type: "RunList", ...filter, before: runPages.at(-1) ?? null }, LIVE],
    timeline: [{ type: "RunTimeline", hours, name }, UNTIL_CHANGED],
  };
}
