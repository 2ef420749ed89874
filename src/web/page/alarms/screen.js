// The alarms screen: the configured alarms, and one page of their instances with live states.

import { getJson } from "../core/api.js";
import { div, h, span } from "../core/dom.js";
import { formatDateTime } from "../core/format.js";
import { debounce, status } from "../core/polling.js";
import { createSelect, createTextInput, renderField } from "../form/controls.js";
import { renderReading } from "../points/reading.js";
import { renderEntries } from "../screens/entries.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderInlineCode,
  renderTable,
} from "../ui/components.js";
import { createOffsetPager, createPanel } from "../ui/panel.js";
import { DISPLAY_SEVERITIES } from "./status.js";

const PAGE_SIZE = 50;
const POLL_INTERVAL_MS = 1000;
const STATE_OPTIONS = [
  ["", "All"],
  ["active", "Active"],
  ["pending", "Pending"],
  ["normal", "Normal"],
];
const COLUMNS = [
  "Point|name",
  "Alarm|desktop-only",
  "State",
  "Value|number value",
  "Severity|desktop-only",
  "Since|desktop-only nowrap",
];

/** @param {AlarmInstance} instance */
function renderState({ state, severity }) {
  if (state === "active") return renderBadge(DISPLAY_SEVERITIES[severity], "Active");
  return state === "pending" ? renderBadge("idle", "Pending") : renderBadge("good", "Normal");
}

/** @param {AlarmInstance} instance */
function renderRow(instance) {
  const { alarm, source, severity, since, error } = instance;
  return {
    key: `${alarm} ${source}`,
    cells: [
      [
        source,
        span("mobile-only", div("muted", `${alarm} · ${severity}`)),
        error && h("p", { class: "error" }, renderInlineCode(error)),
      ],
      alarm,
      renderState(instance),
      renderReading(instance),
      severity,
      since && formatDateTime(since),
    ],
  };
}

/** @param {ScreenContext} context */
function renderInstances({ query, signal }) {
  const filters = {
    alarm: createSelect(
      [["", "All"], ...Object.keys(status.point_alarms)],
      query.get("alarm") ?? "",
    ),
    state: createSelect(STATE_OPTIONS, query.get("state") ?? ""),
    search: createTextInput({ type: "search" }),
  };
  const pager = createOffsetPager(PAGE_SIZE, () => reload());
  const { element, reload } = createPanel(
    signal,
    async () => {
      const filterValues = Object.entries(filters).map(([key, { value }]) => [key, value.trim()]);
      /** @type {{total: number, items: AlarmInstance[]}} */
      const { total, items } = await getJson(["alarms"], {
        query: { ...Object.fromEntries(filterValues), ...pager.getQuery() },
      });
      if (total === 0)
        return renderEmptyState(
          "alarms",
          "No matching points",
          "No enabled alarm has a point that passes these filters.",
        );
      return [renderTable(COLUMNS, items.map(renderRow)), pager.render(total)];
    },
    POLL_INTERVAL_MS,
  );
  const toolbar = div(
    "toolbar",
    renderField("Alarm", filters.alarm),
    renderField("State", filters.state),
    renderField("Search points", filters.search),
  );
  toolbar.oninput = debounce(pager.reset);
  return renderCard("Monitored points", div("stack", toolbar, element));
}

/** Handles `alarms?alarm=NAME&state=STATE`. @param {ScreenContext} context */
export const renderAlarms = (context) => [
  renderEntries(context),
  Object.keys(status.point_alarms).length > 0 && renderInstances(context),
];
