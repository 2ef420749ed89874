// The alarm editor's form hints, and its preview on the latest values.

import { requestJson } from "../core/api.js";
import { h } from "../core/dom.js";
import { formatCount, pluralize } from "../core/format.js";
import { createPreviewPanel } from "../form/preview.js";
import { renderReading } from "../points/reading.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  renderEmptyState,
  renderInlineCode,
  renderTable,
} from "../ui/components.js";

/** @type {FormHints} */
export const ALARM_HINTS = {
  primaryKeys: ["point", "raise", "clear", "delay", "severity", "message"],
  labels: { raise: "Raise when", clear: "Clear when" },
  examples: { raise: "value > 80", clear: "value < 75", delay: "10s" },
};

/** @type {Record<AlarmPreviewItem["outcome"], [Severity, string]>} */
const OUTCOMES = {
  raise: ["warn", "Raises"],
  clear: ["good", "Clears"],
  hold: ["idle", "Keeps its state"],
  bad: ["idle", "Keeps its state"],
  unread: ["idle", "Not read"],
  failed: ["bad", "Fails"],
};

/** @param {Json} config @param {string} name @returns {Promise<Child>} */
async function renderOutcomes(config, name) {
  if (!config.point)
    return renderEmptyState("alarms", "Choose a point", "Its latest value will show here.");
  // The placeholder condition lists the points before the user has entered one.
  const json = { name, config: { raise: "false", ...config } };
  /** @type {{total: number, items: AlarmPreviewItem[]}} */
  const { total, items } = await requestJson("POST", ["alarm-preview"], { json });
  if (total === 0)
    return renderEmptyState("alarms", "No matching points", "No enabled device has such a point.");
  const rows = items.map((item) => ({
    key: item.source,
    cells: [
      [item.source, item.error && h("p", { class: "error" }, renderInlineCode(item.error))],
      renderReading(item),
      config.raise && renderBadge(...OUTCOMES[item.outcome]),
    ],
  }));
  const truncationNote =
    total > items.length && ` The first ${formatCount(items.length)} are shown.`;
  return [
    h("p", {}, `Matches ${pluralize(total, "point")}.`, truncationNote),
    renderTable(["Point|name", "Value|number value", "Result"], rows),
  ];
}

/** @param {AbortSignal} signal @param {() => string} getName @param {SchemaForm} fields */
export function renderAlarmPreview(signal, getName, fields) {
  const { element, reload } = createPreviewPanel(
    signal,
    fields,
    () => ["alarms", getName()],
    (config) => renderOutcomes(config, getName()),
  );
  const help = "The conditions on the latest values, without the delay. No alarm is raised.";
  return renderCard(
    "Preview",
    [h("p", { class: "help" }, help), element],
    renderButton("Refresh", reload, "small"),
  );
}
