// A form in a modal dialog.
//
// A form has `title`, `actionLabel`, `body(app, fields)` and `message(app, fields)`, which is null until the form is
// valid. Optional: `getQueries(app, fields)`, whose keys start with "dialog", `onSuccess(app, response)`, and
// `isReadyOnEnter(app, input)`, which is false if Enter in `input` should move to the next field and not submit.
import { h } from "./dom.js";
import { banner, button } from "./components.js";

export const getDialogQueries = (app) => app.dialog?.form.getQueries?.(app, app.dialog.fields);

export function renderDialog(app) {
  const { dialog } = app;
  if (!dialog) return null;
  const { form, fields } = dialog;
  const message = form.message(app, fields);
  const isPending = Boolean(dialog.isSent);
  const close = () => app.dialog === dialog && app.update({ dialog: null });
  const onSuccess = (response) => {
    close();
    form.onSuccess?.(app, response);
  };
  const onError = (error) => {
    Object.assign(dialog, { error, isSent: false });
    if (app.dialog === dialog) app.update();
    else app.showAlert("Error", error);
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (!message || dialog.isSent || app.isPending(message)) return;
    Object.assign(dialog, { error: "", isSent: true });
    app.runAction(message, onSuccess, onError);
  };
  // Escape closes only a form with no input to lose. Browsers let a page refuse `cancel` only once in a row.
  const oncancel = (event) => {
    if (!dialog.isEdited) return;
    event.preventDefault();
    dialog.wasEscapeIgnored = true;
    app.update();
  };
  const onkeydown = (event) => {
    if (event.key === "Escape") oncancel(event);
    if (event.key === "Enter" && event.target.localName === "input" && form.isReadyOnEnter?.(app, event.target) === false) {
      event.preventDefault();
      const inputs = [...event.currentTarget.querySelectorAll("input")];
      inputs[inputs.indexOf(event.target) + 1]?.focus();
    }
  };
  const state = { "aria-busy": isPending, "aria-disabled": isPending || !message || app.isPending(message) };
  return h(
    "dialog",
    { key: form.title, "aria-label": form.title, onclose: close, oncancel, onkeydown },
    h(
      "form",
      { onsubmit },
      h("h2", {}, form.title),
      h("div", { class: "fields" }, form.body(app, fields)),
      app.poller.outage && banner("Missed", app.poller.outage, { key: "outage" }),
      dialog.error && banner("Error", dialog.error, { role: "alert" }),
      h(
        "div",
        { class: "bar end" },
        dialog.wasEscapeIgnored && h("small", { class: "muted", role: "status" }, "Close discards your changes."),
        button("Close", close),
        h("button", { class: "primary", ...state }, form.actionLabel),
      ),
    ),
  );
}

export function setField(app, name, value) {
  app.dialog.fields[name] = value;
  app.dialog.error = "";
  app.dialog.isEdited = true;
  app.update();
}

export function field(app, name, label, { tag = "input", help, children, ...props } = {}) {
  const oninput = (event) => setField(app, name, event.target.value);
  const state = { "aria-label": label, value: app.dialog.fields[name] ?? "", oninput };
  const control = h(tag, { spellcheck: "false", autocomplete: "off", ...state, ...props }, children);
  return h("label", { key: name, class: "field" }, label, control, help && h("small", { class: "muted" }, help));
}

export function checkbox(app, name, label) {
  const onchange = (event) => setField(app, name, event.target.checked);
  const box = h("input", { type: "checkbox", checked: Boolean(app.dialog.fields[name]), onchange });
  return h("label", { key: name, class: "check" }, box, label);
}

// Renders the preview or its error. The previous preview stays visible while the next one loads.
export function renderPreview(app, render) {
  const [response, error] = [app.data.dialogPreview, app.poller.errors.dialogPreview];
  let content = "…";
  if (error) content = h("p", { class: "problem" }, error);
  else if (response) content = render(response);
  return h("div", { key: "preview", class: "preview", role: "region", "aria-label": "Preview" }, content);
}

// Returns the preview if it matches the current field values, or else null.
export const getCurrentPreview = (app) => (app.poller.isCurrent("dialogPreview") ? app.data.dialogPreview : null);
