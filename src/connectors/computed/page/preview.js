// Evaluates the point editor's unsaved expression against the live values of its sources.

import { requestJson } from "../../../core/api.js";
import { div, h } from "../../../core/dom.js";
import { debounce } from "../../../core/polling.js";
import { renderReading } from "../../../points/reading.js";
import { renderInlineCode, renderTable } from "../../../ui/components.js";
import { createPanel } from "../../../ui/panel.js";

const POLL_INTERVAL_MS = 1000;

/** @param {string} text */
const renderHelp = (text) => h("p", { class: "help" }, renderInlineCode(text));

/** @param {PointInput} input @param {DeviceConfig} device @param {Json} point @returns {Promise<Child>} */
async function renderResult(input, { settings, profile = {} }, point) {
  const { expr, sources = {}, max_age, units } = point;
  const incompleteSource = Object.entries(sources).find(([, reference]) => !reference);
  if (incompleteSource) return renderHelp(`Choose a point for \`${incompleteSource[0]}\`.`);
  if (!expr && !point.sources) return renderHelp("Add sources, and enter an expression.");
  const json = {
    // The placeholder expression shows the sources before the user has entered one.
    point: { expr: expr ?? "0", sources, max_age },
    device: {
      sources: { ...profile.sources, ...settings.sources },
      max_age: settings.max_age ?? profile.max_age,
    },
  };
  const result = await requestJson("POST", [input.type.name, "preview"], { json });
  const rows = Object.entries(result.sources).map(([name, source]) => ({
    key: name,
    cells: [h("code", {}, name), source.point, renderReading(source)],
  }));
  return [
    expr &&
      h("output", { class: "line" }, "Result", h("b", {}, renderReading({ ...result, units }))),
    result.error && h("p", { class: "error" }, renderInlineCode(result.error)),
    rows.length > 0 && renderTable(["Variable", "Point|name", "Value|number value"], rows),
  ];
}

/** @type {NonNullable<PageExtension["renderPointPreview"]>} */
export function renderPointPreview(input, device, fields, signal) {
  const render = () => renderResult(input, device, fields.read());
  const { element, reload } = createPanel(signal, render, POLL_INTERVAL_MS);
  fields.element.addEventListener("input", debounce(reload), { signal });
  return div("inset stack tight", h("h3", {}, "Preview"), element);
}
