// The dashboard as a Jupyter widget.
import { Dashboard } from "./app.js";

const TIMEOUT_MESSAGE = "The kernel is busy or gone, so this may be out of date. After a restart, run the cell again.";
const QUERY_TIMEOUT_MS = 120_000;

function render({ model, el }) {
  // Every view of the widget, in every browser, receives every reply.
  const pendingRequests = new Map();
  const onResponsePart = ({ id, part, is_last: isLast }) => pendingRequests.get(id)?.(part, isLast);
  const hideSnapshot = `.${model.get("snapshot_class")} { display: none !important; }`;
  const style = el.appendChild(document.createElement("style"));

  // An action has no timeout, because a busy kernel still executes it later.
  async function sendRequests(messages, { isAction } = {}) {
    const id = Math.random().toString(36);
    let timer;
    try {
      const replies = await new Promise((resolve, reject) => {
        let text = "";
        pendingRequests.set(id, (part, isLast) => {
          text += part;
          if (isLast) resolve(JSON.parse(text));
        });
        if (!isAction) timer = setTimeout(reject, QUERY_TIMEOUT_MS);
        model.send({ id, messages });
      });
      // Hide the snapshot only after a reply: a view restored from a saved notebook has no kernel, and must keep it.
      style.textContent ||= hideSnapshot;
      return replies;
    } catch {
      throw new Error(TIMEOUT_MESSAGE);
    } finally {
      clearTimeout(timer);
      pendingRequests.delete(id);
    }
  }

  model.on("msg:custom", onResponsePart);
  const dashboard = new Dashboard(el, {
    sendRequests,
    timeoutMessage: TIMEOUT_MESSAGE,
    frameUrl: model.get("frame_url"),
    pageUrl: model.get("page_url"),
    notebookPath: model.get("notebook_path"),
  });
  return () => {
    model.off("msg:custom", onResponsePart);
    dashboard.close();
  };
}

export default { render };
