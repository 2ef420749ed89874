// The initial value and the hints of the route editor's form.

import { getJson } from "../core/api.js";
import { status } from "../core/polling.js";
import { createMapField } from "../form/composite-fields.js";

/** @type {FormHints} */
const ROUTE_HINTS = {
  primaryKeys: [
    "from",
    "to",
    "match",
    "split",
    "when",
    "aggregate",
    "topic",
    "data",
    "priority",
    "retain",
  ],
  examples: {
    match: "bus/+",
    split: "msg.data.readings",
    when: "msg.data.values.voltage > 240",
    topic: "site/{{ .gateway.id }}/{{ .msg.topic }}",
    data: '{"volts": {{ .msg.data.values.voltage }}}',
  },
  nested: {
    aggregate: {
      examples: { window: "1m" },
      labels: { points: "Functions by point" },
      fieldFactories: {
        points: (spec) => createMapField(spec, { keyLabel: "Point", valueLabel: "Functions" }),
      },
    },
  },
};

/** Preselects the input and the output if there is only one of each. */
export function createInitialRoute() {
  const getSoleKey = (/** @type {object} */ table) =>
    Object.keys(table).length === 1 ? Object.keys(table) : [];
  return { from: getSoleKey(status.inputs), to: getSoleKey(status.outputs) };
}

/** @param {string | undefined} name @returns {Promise<FormHints>} */
export async function loadRouteHints(name) {
  const inputs = Object.keys(status.inputs);
  const routes = Object.keys(status.routes).filter((other) => other !== name);
  const from = [...inputs, ...routes, "gateway.alarms", "gateway.audit"];
  const { items: to } = await getJson(["route-targets"]);
  return { ...ROUTE_HINTS, choices: { from, to } };
}
