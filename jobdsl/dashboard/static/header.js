// The scheduler's health, the login, and notifications.
import { h } from "./dom.js";
import { formatCount, formatTimestamp } from "./format.js";
import { actionButton, badge, banner, button, emptyState, link, mutedText, runLink, section } from "./components.js";

// Returns the severity, the label and an optional hint.
function getHealthIndicator({ data, poller }) {
  if (poller.isUnresponsive) return ["Error", "Not answering"];
  if (poller.outage || !data.health)
    return ["Idle", poller.outage || poller.errors.health ? "Not connected" : "Connecting…"];
  const { status } = data.health;
  const isStopped = status.state === "draining" || (!status.scheduling && !status.standby);
  if (status.problems.length > 0) {
    const hint = status.problems.join(" ").replaceAll("`", "");
    if (status.fault) return ["Error", "Fault", hint];
    // A copy of a home has no workers, and cannot be started from here.
    if (isStopped && status.pending && status.workers > 0) return ["Error", "Stopped", hint];
    return ["Error", status.suspended ? "Suspended" : "Problem", hint];
  }
  if (isStopped) return ["Idle", "Idle"];
  return status.suspended ? ["Paused", "Suspended"] : ["Finished", "Scheduler running"];
}

export function renderHeader(app) {
  const { status, user } = app.data.health ?? {};
  const [severity, label, hint] = getHealthIndicator(app);
  const host = status && `Process ${status.pid} (${status.role})${status.standby ? `, standby ${status.standby}` : ""}`;
  const start = label === "Stopped" && user && actionButton(app, "Start the scheduler", { type: "StartScheduler" });
  return [
    h(
      "header",
      { class: "bar" },
      h(
        "h1",
        {},
        link("jobdsl", () => app.open({}), { title: "The overview" }),
      ),
      h("span", { class: "badge health", "data-status": severity, title: host, role: "status" }, label),
      user && renderUserControls(app),
    ),
    hint && banner(severity, [h("span", { class: "fill" }, hint), start], { key: "advice", class: "banner bar" }),
    status?.suspended && banner("Paused", "The queue is suspended. Only system jobs start.", { key: "suspension" }),
  ];
}

function renderUserControls(app) {
  const { status, user, may_manage: mayManage, running, queued, paused } = app.data.health;
  const renderCount = (number, text, states) =>
    link([h("b", {}, number.toLocaleString("en")), ` ${text}`], () => openRuns(app, states), { title: null });
  const [actionLabel, type] = status.suspended ? ["Resume queue", "ResumeQueue"] : ["Suspend queue", "SuspendQueue"];
  return [
    renderCount(running, "running", "Running Pausing"),
    renderCount(queued, "queued", "Queued"),
    paused > 0 && renderCount(paused, "paused", "Paused"),
    h(
      "span",
      { class: "muted fill" },
      h("span", { class: "optional" }, `${formatCount(status.workers, "worker")} · `),
      user,
    ),
    app.pageUrl && h("a", { href: app.pageUrl, target: "_blank" }, "Open as a page"),
    button(
      ["Notifications", status.unread > 0 && [" ", h("span", { class: "count" }, status.unread)]],
      () => app.update({ showsNotifications: !app.showsNotifications }),
      { key: "notifications", "aria-expanded": app.showsNotifications },
    ),
    mayManage && actionButton(app, actionLabel, { type }, { key: "queue" }),
  ];
}

async function openRuns(app, states) {
  app.open({ states });
  await app.poller.refresh();
  app.root.querySelector('section[aria-label="Runs"]')?.focus();
}

export function renderLogin(app) {
  const onsubmit = (event) => {
    event.preventDefault();
    app.runAction({ type: "LogIn", ...Object.fromEntries(new FormData(event.target)) });
  };
  const renderInput = (label, props) => h("input", { "aria-label": label, placeholder: label, ...props });
  return section(
    "Log in",
    mutedText("This home has a password, or it has changed."),
    h(
      "form",
      { class: "bar toolbar", onsubmit },
      renderInput("User", { name: "user", autocomplete: "username" }),
      renderInput("Password", { name: "password", type: "password", autocomplete: "current-password" }),
      h("button", { class: "primary" }, "Log in"),
    ),
  );
}

export function renderNotifications(app) {
  const notifications = app.data.notifications;
  if (!app.showsNotifications || !notifications) return null;
  const renderItem = (notification) =>
    h(
      "li",
      { key: notification.number, class: notification.unread ? "unread" : null },
      h(
        "span",
        { class: "bar subject" },
        badge(notification.status, notification.outcome),
        notification.run ? runLink(app, notification.run) : notification.name,
      ),
      h(
        "span",
        { class: "cause" },
        notification.count > 1 && `${notification.count} times. `,
        notification.topic && `[${notification.topic}] `,
        notification.message.split("\n")[0],
        notification.delivery_error && ` Not delivered: ${notification.delivery_error}`,
      ),
      mutedText(formatTimestamp(notification.time, app.now)),
    );
  return section(
    "Notifications",
    notifications.length > 0 &&
      actionButton(app, "Mark all read", { type: "MarkRead", until: notifications[0].number }),
    notifications.length ? h("ul", { class: "notifications" }, notifications.map(renderItem)) : emptyState("No notifications."),
  );
}
