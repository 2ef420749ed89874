// The preview of a form's unsaved value.

import { ApiError } from "../core/api.js";
import { debounce } from "../core/polling.js";
import { renderEmptyState } from "../ui/components.js";
import { createPanel } from "../ui/panel.js";

const RELOAD_DELAY_MS = 400;

/**
 * Creates a panel that `render` fills after each edit. Validation errors are shown in the form.
 * @param {AbortSignal} signal
 * @param {SchemaForm} fields
 * @param {() => (string | number)[]} getConfigPath
 * @param {(config: Json) => Promise<Child>} render
 */
export function createPreviewPanel(signal, fields, getConfigPath, render) {
  const { element, reload } = createPanel(signal, async () => {
    const [configPath, config] = [getConfigPath(), fields.read()];
    const isCurrent = () => JSON.stringify(config) === JSON.stringify(fields.read());
    try {
      const content = await render(config);
      if (isCurrent()) {
        fields.clearErrors();
        fields.checkControls();
      }
      return content;
    } catch (error) {
      if (!(error instanceof ApiError && error.diagnostics.length > 0)) throw error;
      if (isCurrent()) fields.showErrors(error, configPath);
      return renderEmptyState(
        "warn",
        "The settings are invalid",
        "The errors are marked in the form.",
      );
    }
  });
  const scheduleReload = debounce(() => signal.aborted || reload(), RELOAD_DELAY_MS);
  fields.element.addEventListener("input", scheduleReload, { signal });
  return { element, reload, scheduleReload };
}
