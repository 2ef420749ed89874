// The data flow diagram: inputs, routes and outputs as nodes, with edges animated by traffic.

/** @import { Health } from "./health.js" */
import { getOwnProperty } from "../core/config.js";
import { div, h, patchChildren, span, svg } from "../core/dom.js";
import { capitalize, sum } from "../core/format.js";
import { status, watchStatus } from "../core/polling.js";
import { buildHref } from "../core/navigation.js";
import { renderIcon } from "../ui/icons.js";
import { renderBadge, renderInlineCode } from "../ui/components.js";
import { listHealth, getDetailHref } from "./health.js";

/** How long an edge stays animated after an event, to span slow poll intervals. */
const ACTIVITY_TIMEOUT_MS = 5000;
/** Horizontal offset of the control points of an edge between two routes. */
const BACK_EDGE_OFFSET_PX = 34;

/** @param {string} section @param {Health} health */
const renderNode = (section, health) =>
  h(
    "a",
    {
      class: `node ${health.severity}`,
      href: getDetailHref(section, health.name),
      "data-key": `${section}.${health.name}`,
    },
    div("line", h("strong", {}, health.name), renderBadge(health.severity, health.state)),
    div("line muted", span("", health.subtitle), health.rate && span("rate", health.rate)),
    div("muted", health.statistics),
    health.forecast && div("muted", health.forecast),
    health.error && h("p", { class: "error", title: health.error }, renderInlineCode(health.error)),
  );

/** @param {string} section @param {Health[]} entries */
const renderColumn = (section, entries) =>
  div(
    "column",
    h(
      "h3",
      {},
      capitalize(section),
      h(
        "a",
        {
          class: "button subtle small",
          href: buildHref(["add", section]),
          "aria-label": `Add to ${section}`,
        },
        renderIcon("add"),
      ),
    ),
    div(
      "nodes",
      entries.map((rect) => renderNode(section, rect)),
    ),
  );

/** Returns each edge's left node, right node and route name. */
function listEdges() {
  return Object.entries(status.routes).flatMap(([name, { from, to }]) => [
    ...from.map((source) => ({
      name,
      left: `${getOwnProperty(status.inputs, source) ? "inputs" : "routes"}.${source}`,
      right: `routes.${name}`,
      className: "",
    })),
    ...to.map((target) =>
      getOwnProperty(status.outputs, target)
        ? { name, left: `routes.${name}`, right: `outputs.${target}`, className: "" }
        : { name, left: `inputs.${target}`, right: `routes.${name}`, className: "command" },
    ),
  ]);
}

/** Sorts each column by the mean row of its nodes' sources, to reduce edge crossings. */
function renderColumns() {
  const edges = listEdges();
  /** @type {Map<string, number>} */
  const rowIndexes = new Map();
  return ["inputs", "routes", "outputs"].map((section) => {
    const getMeanSourceRow = (/** @type {Health} */ { name }) => {
      const sourceRows = edges
        .filter(({ right }) => right === `${section}.${name}`)
        .flatMap(({ left }) => rowIndexes.get(left) ?? []);
      return sourceRows.length > 0 ? sum(sourceRows) / sourceRows.length : rowIndexes.size;
    };
    const entries = listHealth(section).sort((a, b) => getMeanSourceRow(a) - getMeanSourceRow(b));
    entries.forEach(({ name }, rowIndex) => rowIndexes.set(`${section}.${name}`, rowIndex));
    return renderColumn(section, entries);
  });
}

/** @param {DOMRect} left @param {DOMRect} right @param {DOMRect} bounds */
function buildEdgePath(left, right, bounds) {
  const [y1, y2] = [left, right].map((rect) => rect.top + rect.height / 2 - bounds.top);
  const [x1, x2] = [left.right - bounds.left, right.left - bounds.left];
  if (x1 > x2)
    return `M${x2} ${y1 + 12}C${x2 - BACK_EDGE_OFFSET_PX} ${y1 + 12} ${x2 - BACK_EDGE_OFFSET_PX} ${y2} ${x2} ${y2}`;
  return `M${x1} ${y1}C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}`;
}

/** @param {AbortSignal} signal */
export function renderFlowDiagram(signal) {
  const [edges, columns] = [svg("svg", { class: "edges", "aria-hidden": "true" }), div("columns")];
  const element = div("flow", edges, columns);
  /**
   * The `passed` counter of each route, and when it last changed.
   * @type {Map<string, {passed: number, changedAt: number}>}
   */
  const routeActivity = new Map();

  function renderEdges() {
    const nodes = new Map(
      [...columns.querySelectorAll(".node")].map((node) => [node.getAttribute("data-key"), node]),
    );
    const bounds = element.getBoundingClientRect();
    patchChildren(
      edges,
      listEdges().map(({ name, left, right, className: className }) => {
        const [from, to] = [nodes.get(left), nodes.get(right)];
        if (!from || !to) return null;
        const isActive =
          Date.now() - (routeActivity.get(name)?.changedAt ?? 0) < ACTIVITY_TIMEOUT_MS;
        const state =
          to.matches(".bad, .idle") || from.matches(".bad, .idle")
            ? "inactive"
            : isActive && "active";
        return svg("path", {
          class: `${className} ${state || ""}`,
          d: buildEdgePath(from.getBoundingClientRect(), to.getBoundingClientRect(), bounds),
        });
      }),
    );
  }
  watchStatus(signal, () => {
    for (const [name, { passed }] of Object.entries(status.routes)) {
      const previous = routeActivity.get(name);
      if (previous?.passed !== passed)
        routeActivity.set(name, { passed, changedAt: previous ? Date.now() : 0 });
    }
    patchChildren(columns, renderColumns());
    renderEdges();
  });
  const resizeObserver = new ResizeObserver(renderEdges);
  resizeObserver.observe(element);
  signal.addEventListener("abort", () => resizeObserver.disconnect());
  return element;
}
