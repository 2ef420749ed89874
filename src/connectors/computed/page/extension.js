// The page extension of computed points. Imports are relative to the URL that this file is served at.

import { h } from "../../../core/dom.js";
import { createMapField } from "../../../form/composite-fields.js";
import { renderPointPreview } from "./preview.js";

/** @param {string[]} usedNames */
const suggestVariable = (usedNames) =>
  [..."abcdefghijklmnopqrstuvwxyz"].find((letter) => !usedNames.includes(letter)) ?? "";

/** @type {FormHints["fieldFactories"]} */
const fieldFactories = {
  sources: (spec) =>
    createMapField(spec, {
      keyLabel: "Variable",
      valueLabel: "Point",
      suggestKey: suggestVariable,
    }),
};

/** @param {LivePoint} point */
function renderExpression({ expr, sources }) {
  const lines = Object.entries(sources).map(([name, reference]) => `${name} = ${reference}`);
  return h("code", { class: "wrap", title: lines.join("\n") }, expr);
}

/** @type {PageExtension} */
export default {
  hasConnection: false,
  connectorHints: { hidden: ["offline_after", "max_probe_interval"] },
  deviceHints: { primaryKeys: ["interval"], fieldFactories },
  pointHints: {
    primaryKeys: ["name", "units", "sources", "expr"],
    hidden: ["write", "poll"],
    examples: { name: "total", expr: "a + b", units: "kW" },
    fieldFactories,
  },
  defaultDeviceName: "site",
  deviceHelp: "A device groups computed points, which are evaluated and reported together.",
  pointColumns: [{ title: "Expression", render: renderExpression }],
  describeNoPoints: () => ({
    help: "Add a point, and choose the points that it is computed from.",
  }),
  renderPointPreview,
};
