// The overview's card of active alarms on points.

import { div, h } from "../core/dom.js";
import { formatCount, formatDateTime } from "../core/format.js";
import { buildHref } from "../core/navigation.js";
import { status } from "../core/polling.js";
import { renderCard, renderLink, renderTable } from "../ui/components.js";
import { renderSeverity } from "./status.js";

const MAX_ROWS = 5;

/** Renders the most severe alarms, or nothing if none is active. */
export function renderActiveAlarms() {
  const rows = status.alarms
    .flatMap(({ severity, ...alarm }) => (severity ? [{ severity, ...alarm }] : []))
    .slice(0, MAX_ROWS)
    .map(({ name, source, severity, message, since }) => ({
      key: `${name} ${source}`,
      cells: [
        renderSeverity(severity),
        div("wrap", h("b", {}, name), " on ", source, div("muted", message)),
        formatDateTime(since),
      ],
    }));
  const total = status.active_point_alarms;
  return (
    rows.length > 0 &&
    renderCard(
      "Active alarms",
      renderTable(["Severity", "Alarm", "Since|desktop-only nowrap"], rows),
      renderLink(
        total > rows.length ? `View all ${formatCount(total)}` : "View",
        buildHref(["alarms"], { state: "active" }),
        "small",
      ),
    )
  );
}
