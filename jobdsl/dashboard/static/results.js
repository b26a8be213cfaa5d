// The content of a run's tabs: text, a page of a value, charts or the executed notebook.
import { h } from "./dom.js";
import { actionButton, emptyState, link, mutedText, stepButton, table } from "./components.js";

const PAGE_ROWS = 50;
const FORMAT_NAMES = {
  csv: "exact CSV",
  "spreadsheet.csv": "CSV for spreadsheets",
  parquet: "Parquet",
  json: "JSON",
  log: "the log",
  ipynb: "the notebook",
};

export function renderTabContent(app, tab) {
  const content = app.data.content;
  // The previous page of a value stays visible while the next one loads.
  if (!content || !(app.poller.isCurrent("content") || content.total)) return emptyState("Loading…");
  const { message, text, columns, items, images = [], document, breadcrumbs: keyPath = [] } = content;
  const formats = content.formats ?? { Log: ["log"], Notebook: ["ipynb"] }[tab] ?? [];
  const regionProps = { key: tab, tabindex: 0, role: "region", "aria-label": tab };
  const pageProps = { ...regionProps, scrollKey: JSON.stringify([keyPath, content.offset]) };
  const renderRow = (row, index) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, (content.offset + index + 1).toLocaleString("en")),
      row.map((cell) => h("td", {}, cell)),
    );
  const renderImage = (data, index) => h("img", { src: `data:image/png;base64,${data}`, alt: `Chart ${index + 1}` });
  const isEmpty = !(message || text || document || images.length);
  return [
    (message || formats.length > 0) &&
      h(
        "div",
        { key: "tools", class: "bar toolbar" },
        renderBreadcrumbs(app, keyPath),
        h("span", { class: "muted fill" }, message),
        formats.map((format) => downloadButton(app, format)),
      ),
    columns &&
      table(["#", ...columns], content.rows.map(renderRow), { ...pageProps, class: "scroller output figures" }),
    items &&
      table(
        ["Key", "Value"],
        items.map((item, index) => renderItemRow(app, item, content.offset + index)),
        { ...pageProps, class: "scroller output items" },
      ),
    text && h("pre", { ...regionProps, class: `output ${tab.toLowerCase()}` }, text),
    images.length > 0 && h("div", { ...regionProps, class: "charts" }, images.map(renderImage)),
    document && renderFrame(app, tab, document),
    isEmpty && emptyState(tab === "Log" ? "Nothing is logged yet." : "Empty."),
    content.total > PAGE_ROWS && renderRowPager(app, content),
  ];
}

// The frame has an opaque origin and no network access. It reads the document from its name once, on load.
function renderFrame(app, title, document) {
  const sandboxProps = { sandbox: "allow-scripts", referrerpolicy: "no-referrer" };
  return h("iframe", { key: `${title} ${document.length}`, title, ...sandboxProps, name: document, src: app.frameUrl });
}

function renderItemRow(app, { key, text, is_expandable: isExpandable }, index) {
  const open = () => app.updateView({ tab: "Value", path: [...app.view.path, index], offset: 0 });
  const value = isExpandable ? link(text, open, { class: "link opens", "aria-label": `Open ${key}: ${text}` }) : text;
  return h("tr", {}, h("td", {}, key), h("td", { class: "wrapping" }, value));
}

function renderBreadcrumbs(app, keyPath) {
  const renderCrumb = (text, depth) =>
    link(text, () => app.updateView({ path: app.view.path.slice(0, depth), offset: 0 }));
  const crumbs = ["Whole value", ...keyPath.slice(0, -1)].map((text, depth) => [renderCrumb(text, depth), " › "]);
  return keyPath.length > 0 && h("span", {}, crumbs, h("b", {}, keyPath.at(-1)));
}

function renderRowPager(app, { total, offset }) {
  const last = Math.floor((total - 1) / PAGE_ROWS) * PAGE_ROWS;
  const currentOffset = app.view.offset;
  const renderStepButton = (text, to) =>
    stepButton(text, to !== currentOffset && to >= 0 && to <= last, () => app.updateView({ offset: to }));
  const numbers = [offset + 1, Math.min(offset + PAGE_ROWS, total), total].map((number) => number.toLocaleString("en"));
  return h(
    "div",
    { key: "pager", class: "bar pager" },
    mutedText(`${numbers[0]} to ${numbers[1]} of ${numbers[2]}`),
    h(
      "span",
      { class: "bar" },
      renderStepButton("First", 0),
      renderStepButton("Previous", currentOffset - PAGE_ROWS),
      renderPageInput(app, last / PAGE_ROWS + 1),
      renderStepButton("Next", currentOffset + PAGE_ROWS),
      renderStepButton("Last", last),
    ),
  );
}

function renderPageInput(app, pageCount) {
  const value = String(Math.floor(app.view.offset / PAGE_ROWS) + 1);
  const onchange = ({ target }) => {
    const page = Math.min(Math.max(Math.round(Number(target.value || value)), 1), pageCount);
    target.value = page;
    app.updateView({ offset: (page - 1) * PAGE_ROWS });
  };
  const title = `Page, from 1 to ${pageCount.toLocaleString("en")}`;
  return h("input", { type: "number", "aria-label": "Page", title, min: 1, max: pageCount, value, onchange });
}

function downloadButton(app, format) {
  const message = { type: "Download", run: app.view.run, format, path: app.view.path };
  return actionButton(app, `Download ${FORMAT_NAMES[format]}`, message, {
    key: format,
    onSuccess: (file) => saveFile(app, file),
  });
}

export function renderAttachment(app, run, { name, size }) {
  const message = { type: "Download", run: run.id, format: "attachment", name };
  const downloadLink = actionButton(app, name, message, {
    class: "link",
    "aria-label": `Download ${name}`,
    onSuccess: (file) => saveFile(app, file),
  });
  return h("div", { key: name }, downloadLink, mutedText(` (${size})`));
}

async function saveFile(app, { name, key }) {
  const parts = [];
  for (let isLast = false; !isLast;) {
    const { response, error } = await app.send({ type: "DownloadPart", key });
    if (error) return app.showAlert("Error", error);
    const text = atob(response.data);
    parts.push(new Blob([new Uint8Array(text.length).map((_, index) => text.charCodeAt(index))]));
    isLast = response.is_last;
  }
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  Object.assign(window.document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
