// The dashboard application: view state, pending actions and rendering.
import { h, patch } from "./dom.js";
import { BROWSER_TIMEZONE } from "./format.js";
import { renderDialog, getDialogQueries } from "./dialog.js";
import { renderHeader, renderLogin, renderNotifications } from "./header.js";
import { banner, button } from "./components.js";
import { LIVE, Poller } from "./poller.js";
import { selectScreen } from "./screens.js";

// The initial state of each screen. These are the only fields that the URL stores.
export const DEFAULT_VIEW = {
  job: "",
  run: "",
  tab: "",
  path: [],
  offset: 0,
  jobSearch: "",
  jobPages: [],
  hours: 24,
  pipeline: "",
  pipelineDay: "",
  allIncidents: false,
  search: "",
  states: "",
  day: "",
  runPages: [],
};
const PERSISTENT_DATA_KEYS = ["health", "notifications"];
const MAX_SAVED_SCREENS = 20;

export class Dashboard {
  view = DEFAULT_VIEW;
  // The open dialog: its `form`, and the current input in `fields`.
  dialog = null;
  showsNotifications = false;
  #alert = null;
  #pending = new Set();
  #viewHistory = [];
  // By view: the data and scroll position of each screen that was left, for Back.
  #savedScreens = new Map();
  #user;
  #pendingFocusSelector = "";
  #isVisible = true;
  #observer = new IntersectionObserver((entries) => (this.#isVisible = entries.at(-1).isIntersecting));

  // `sendRequests` takes a list of requests and resolves to their replies. `timeoutMessage` is shown if it stalls.
  // `frameUrl` loads a sandboxed frame. `onViewChange` receives each view, and whether the screen changed.
  // `notebookPath` is the path of the notebook that displays the widget.
  constructor(parent, { sendRequests, timeoutMessage, frameUrl, pageUrl, notebookPath, view, onViewChange }) {
    Object.assign(this, { sendRequests, frameUrl, pageUrl, notebookPath, onViewChange });
    this.view = { ...DEFAULT_VIEW, ...view };
    this.root = parent.appendChild(document.createElement("div"));
    this.root.className = "jobdsl-dashboard";
    // Prevents JupyterLab from handling keys as notebook shortcuts.
    this.root.dataset.lmSuppressShortcuts = "true";
    for (const type of ["click", "keydown"]) this.root.addEventListener(type, ignoreRepeats, true);
    this.#observer.observe(this.root);
    this.poller = new Poller({
      sendRequests,
      timeoutMessage,
      getQueries: () => this.#getQueries(),
      onChange: () => {
        this.#discardPreviousUserData();
        this.#render();
      },
      shouldPoll: () => this.#isVisible && !document.hidden,
    });
    this.update();
  }

  close() {
    this.poller.close();
    this.#observer.disconnect();
  }

  get data() {
    return this.poller.data;
  }

  get now() {
    return new Date(this.data.health?.now ?? Date.now()).getTime();
  }

  update(changes) {
    Object.assign(this, changes);
    this.#render();
    return this.poller.refresh();
  }

  // Applies `changes` to the view without leaving the screen.
  updateView(changes) {
    this.#pendingFocusSelector = "";
    if ("tab" in changes || "path" in changes) this.poller.evict("content");
    this.update({ view: { ...this.view, ...changes } });
    this.onViewChange?.(this.view, false);
  }

  filterRuns(changes) {
    this.updateView({ ...changes, runPages: [] });
  }

  openRun(run) {
    this.open({ run });
  }

  openJob(job) {
    this.open({ job });
  }

  // Navigates to the screen of `view`.
  open(view) {
    this.#viewHistory.push([this.view, document.activeElement?.dataset.opens]);
    this.#enterScreen(view);
    this.onViewChange?.(this.view, true);
  }

  back() {
    const [view, opener] = this.#viewHistory.pop() ?? [];
    this.#returnToScreen(view, opener && `[data-opens="${CSS.escape(opener)}"]`);
    this.onViewChange?.(this.view, true);
  }

  // Restores `view` after the browser's Back or Forward.
  restore(view) {
    this.#viewHistory = [];
    this.#returnToScreen(view);
  }

  // Shows the saved data until it is refreshed, so that the screen has its full height and can be scrolled at once.
  #returnToScreen(view, focusSelector) {
    const saved = this.#savedScreens.get(JSON.stringify({ ...DEFAULT_VIEW, ...view }));
    this.#enterScreen(view, focusSelector, saved?.data);
    if (saved) findScrollContainer(this.root).scrollBy(0, this.root.getBoundingClientRect().top - saved.top);
  }

  // Evicts the current screen's data, and saves it with the scroll position.
  #leaveScreen() {
    const entries = Object.entries(this.data).filter(([key]) => !PERSISTENT_DATA_KEYS.includes(key));
    const viewKey = JSON.stringify(this.view);
    this.#savedScreens.delete(viewKey);
    this.#savedScreens.set(viewKey, { data: Object.fromEntries(entries), top: this.root.getBoundingClientRect().top });
    if (this.#savedScreens.size > MAX_SAVED_SCREENS) this.#savedScreens.delete(this.#savedScreens.keys().next().value);
    this.poller.evict(...entries.map(([key]) => key));
  }

  #discardPreviousUserData() {
    const { health } = this.data;
    if (!health || health.user === this.#user) return;
    this.#user = health.user;
    this.#savedScreens.clear();
    this.dialog = null;
    this.poller.evict(...Object.keys(this.data).filter((key) => key !== "health"));
  }

  #enterScreen(view, focusSelector, savedData) {
    this.#leaveScreen();
    Object.assign(this.data, savedData);
    this.#alert = null;
    this.#pendingFocusSelector = focusSelector ?? ".screen section";
    this.update({ view: { ...DEFAULT_VIEW, ...view }, dialog: null, showsNotifications: false });
    if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
  }

  openDialog(form, fields = {}) {
    this.poller.evict(...Object.keys(this.data).filter((key) => key.startsWith("dialog")));
    this.update({ dialog: { form, fields, error: "" } });
  }

  showAlert(status, text) {
    this.#alert = text ? { status, text } : null;
    this.#render();
    this.root.querySelector(".notice")?.scrollIntoView({ block: "nearest" });
  }

  isPending(message) {
    return this.#pending.has(JSON.stringify(message));
  }

  // Sends `message`, and resolves to an object with its `response` or `error`.
  async send(message) {
    const toErrorResponse = (error) => [
      { error: `${error.message} Check whether the action took effect before you repeat it.` },
    ];
    return (await this.sendRequests([message], { isAction: true }).catch(toErrorResponse))[0];
  }

  // Sends `message` unless it is already pending. It stays pending until the page shows its effect.
  async runAction(message, onSuccess, onError = (error) => this.showAlert("Error", error)) {
    if (this.isPending(message)) return;
    this.#pending.add(JSON.stringify(message));
    this.showAlert();
    const { response, error } = await this.send(message);
    if (error) onError(error);
    else await onSuccess?.(response);
    if (message.type !== "Download") {
      this.poller.expire();
      await this.poller.refresh();
    }
    this.#pending.delete(JSON.stringify(message));
    this.#render();
  }

  #getQueries() {
    const health = { health: [{ type: "Health" }, LIVE] };
    if (!this.data.health?.user) return health;
    const notifications = this.showsNotifications && { notifications: [{ type: "NotificationList" }, LIVE] };
    return { ...health, ...notifications, ...selectScreen(this.view).getQueries(this), ...getDialogQueries(this) };
  }

  #render() {
    const findLog = () => this.root.querySelector(".log");
    const previousLog = findLog();
    const isFollowing = !previousLog || previousLog.scrollHeight - previousLog.scrollTop - previousLog.clientHeight < 8;
    const focused = document.activeElement;
    const focusedSection = this.root.contains(focused) && focused.closest("section");
    // Closing the dialog, unlike removing it, returns the focus to the button that opened it.
    if (!this.dialog) this.root.querySelector("dialog")?.close();
    patch(this.root, this.#renderPage().children);
    const dialog = this.root.querySelector("dialog");
    if (dialog && !dialog.open) dialog.showModal();
    const focusTarget = this.#pendingFocusSelector && this.root.querySelector(this.#pendingFocusSelector);
    if (focusTarget) {
      this.#pendingFocusSelector = "";
      focusTarget.focus({ preventScroll: focusTarget.localName === "section" });
    } else if (focusedSection && !focused.isConnected) {
      // The focused button may have been removed, as Cancel is once it has been used.
      focusedSection.focus({ preventScroll: true });
    }
    if (isFollowing) findLog()?.scrollTo({ top: findLog().scrollHeight });
  }

  #renderPage() {
    const { health } = this.data;
    const { errors, outage } = this.poller;
    const failedKey = Object.keys(this.#getQueries()).find((key) => errors[key] && !key.startsWith("dialog"));
    const errorMessage = outage || errors[failedKey];
    const renderAlert = ({ status, text }) =>
      banner(status, [h("span", { class: "fill" }, text), button("Dismiss", () => this.showAlert())], {
        key: "notice",
        class: "banner bar notice",
        role: "alert",
      });
    return h(
      "div",
      {},
      renderHeader(this),
      errorMessage && banner("Error", errorMessage, { key: "problem", role: "alert" }),
      this.#alert && renderAlert(this.#alert),
      health && !health.user && renderLogin(this),
      health?.user && [
        renderNotifications(this),
        h(
          "div",
          { key: `screen ${this.view.run} ${this.view.job}`, class: "screen" },
          selectScreen(this.view).render(this),
        ),
        renderDialog(this),
      ],
      !this.view.run && h("footer", { class: "muted" }, `Times are in ${BROWSER_TIMEZONE}.`),
    );
  }
}

function findScrollContainer(element) {
  for (let parent = element.parentElement; parent; parent = parent.parentElement) {
    if (parent.scrollHeight > parent.clientHeight && /auto|scroll/.test(getComputedStyle(parent).overflowY)) return parent;
  }
  return document.scrollingElement;
}

// The second click of a double click would hit the control that replaced the first: "Resume" instead of "Pause".
function ignoreRepeats(event) {
  const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (isRepeat && event.target.closest("button:not([data-repeats]), .track i")) {
    event.preventDefault();
    event.stopPropagation();
  }
}
