import { div, setChildren, h, generateId } from "../core/dom.js";
import { renderButton, renderError, renderForm, renderSubmitButton } from "./components.js";

/**
 * Opens a modal form. It closes when `onSubmit` completes, unless that throws or returns false.
 * @param {object} options
 * @param {string} options.title
 * @param {Child} options.body
 * @param {string} [options.submitLabel] The label of the button that calls `onSubmit`.
 * @param {() => unknown} [options.onSubmit]
 * @param {Child} [options.extraButton] Shown at the left of the footer.
 * @param {boolean} [options.isDestructive] Gives the initial focus to Cancel.
 * @param {boolean} [options.isWide]
 * @returns {Promise<boolean>} Whether `onSubmit` succeeded.
 */
export function showDialog({
  title,
  body,
  submitLabel,
  onSubmit,
  extraButton,
  isDestructive,
  isWide,
}) {
  const [id, errorSlot] = [generateId(), div("slot")];
  const handleSubmit = async () => {
    setChildren(errorSlot);
    try {
      if ((await onSubmit?.()) !== false) element.close("done");
    } catch (error) {
      setChildren(errorSlot, renderError(error));
      errorSlot.scrollIntoView({ block: "nearest" });
    }
  };
  const cancelButton = renderButton(submitLabel ? "Cancel" : "Close", () => element.close(), "", {
    autofocus: isDestructive,
  });
  const footer = h(
    "footer",
    {},
    div("extra-actions", extraButton),
    cancelButton,
    submitLabel && renderSubmitButton(submitLabel, isDestructive ? "danger" : "primary"),
  );
  const content = renderForm(
    "",
    handleSubmit,
    h("h2", { id }, title),
    div("stack", body, errorSlot),
    footer,
  );
  const element = h(
    "dialog",
    { "aria-labelledby": id, class: isWide ? "modal large" : "modal" },
    content,
  );
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      element.remove();
      resolve(element.returnValue === "done");
    };
  });
}

/**
 * Asks for confirmation before running an irreversible action.
 * @param {string} title
 * @param {Child} text
 * @param {string} submitLabel
 * @param {() => unknown} onSubmit
 */
export const confirmAction = (title, text, submitLabel, onSubmit) =>
  showDialog({ title, body: h("p", {}, text), submitLabel, onSubmit, isDestructive: true });

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog"))
    if (dialog.matches(".modal")) dialog.close();
}
