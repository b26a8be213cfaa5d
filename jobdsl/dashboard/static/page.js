// The entry point of the page that `jobdsl ui` or Jupyter serves. The URL fragment stores the view.
import { Dashboard, DEFAULT_VIEW } from "./app.js";

const main = document.querySelector("main");
const timeoutMessage = `${main.dataset.server} does not answer. What you see may be out of date.`;
const searchParams = new URLSearchParams(location.search);

// A card's link has its view in the query, because Jupyter's login drops the fragment.
if (searchParams.has("view")) {
  const fragment = searchParams.get("view");
  searchParams.delete("view");
  history.replaceState(null, "", `?${searchParams}#${fragment}`);
}
// The dashboard restores the scroll position itself, once the screen is rendered.
history.scrollRestoration = "manual";

// Jupyter authenticates with a session cookie and an XSRF token. `jobdsl ui` uses a bearer token.
function getAuthHeaders() {
  if (main.dataset.server !== "Jupyter") return { Authorization: `Bearer ${searchParams.get("token")}` };
  return { "X-XSRFToken": document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1] ?? "" };
}

async function sendRequests(messages) {
  const url = searchParams.has("home") ? `api?${new URLSearchParams({ home: searchParams.get("home") })}` : "api";
  const headers = { "Content-Type": "application/json", ...getAuthHeaders() };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(messages) }).catch(() => null);
  if (!response?.ok) throw new Error(response ? await response.text() : timeoutMessage);
  return response.json();
}

function readViewFromUrl() {
  const entries = [...new URLSearchParams(location.hash.slice(1))].filter(([name]) =>
    Object.hasOwn(DEFAULT_VIEW, name),
  );
  const parseValue = (defaultValue, text) =>
    Array.isArray(defaultValue) ? text.split(",").map(Number) : defaultValue.constructor(text);
  return Object.fromEntries(entries.map(([name, text]) => [name, parseValue(DEFAULT_VIEW[name], text)]));
}

function writeViewToUrl(view, isNewScreen) {
  const selected = Object.entries(view).filter(([name, value]) => String(value) !== String(DEFAULT_VIEW[name]));
  history[isNewScreen ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(selected)}`);
}

const dashboard = new Dashboard(main, {
  sendRequests,
  timeoutMessage,
  frameUrl: "frame",
  view: readViewFromUrl(),
  onViewChange: writeViewToUrl,
});
addEventListener("popstate", () => dashboard.restore(readViewFromUrl()));
