// Renders a point's value and quality.

import { span } from "../core/dom.js";
import { capitalize, formatValue } from "../core/format.js";
import { renderBadge } from "../ui/components.js";

/** The reasons in `bad` that are unclear as words. @type {Record<string, string>} */
const REASON_LABELS = {
  expr_failed: "Expression failed",
  source_bad: "A source is bad",
  source_stale: "A source is stale",
  source_disabled: "A source is disabled",
};

/** @param {Json} value @param {{units?: string | null}} point */
export const formatWithUnits = (value, { units }) =>
  value === null ? "–" : `${formatValue(value)} ${units ?? ""}`.trimEnd();

/** @param {string} reason A reason in `bad`, such as `not_finite`. */
export const renderBadReason = (reason) =>
  renderBadge("bad", REASON_LABELS[reason] ?? capitalize(reason.replaceAll("_", " ")));

/**
 * Renders the value, or the reason why it is bad.
 * @param {{value: Json, bad: string | null, units?: string | null}} reading
 */
export const renderReading = (reading) =>
  reading.bad ? renderBadReason(reading.bad) : span("", formatWithUnits(reading.value, reading));
