// The setup guide for an unconfigured gateway.

import { div, h, span } from "../core/dom.js";
import { status } from "../core/polling.js";
import { buildHref } from "../core/navigation.js";
import { renderIcon } from "../ui/icons.js";
import { renderLink, renderNotice } from "../ui/components.js";

const STEPS = /** @type {const} */ ([
  {
    section: "inputs",
    linkLabel: "Add an input",
    description: "Choose where data comes from: field devices or a message broker.",
  },
  {
    section: "outputs",
    linkLabel: "Add an output",
    description: "Choose where data goes. It is queued on disk while the connection is down.",
  },
  {
    section: "routes",
    linkLabel: "Add a route",
    description: "Connect an input to an output to start forwarding data.",
  },
]);

/** @param {typeof STEPS[number]} step */
const isDone = (step) => Object.keys(status[step.section]).length > 0;
const findPendingStep = () => STEPS.find((step) => !isDone(step));

/** Returns the URL to open after an entry has been added. */
export function getNextStepHref() {
  const step = findPendingStep();
  return step ? buildHref(["add", step.section]) : buildHref(["overview"]);
}

/** Renders a link to the next pending step, if there is one. */
export function renderNextStep() {
  const step = findPendingStep();
  return (
    step &&
    renderNotice(
      "idle",
      [h("b", {}, "Next. "), step.description],
      renderLink(step.linkLabel, getNextStepHref(), "primary small"),
    )
  );
}

/** Renders all steps, or nothing if all are complete. */
export function renderGuide() {
  const next = findPendingStep();
  const steps = STEPS.map((step, index) =>
    h(
      "li",
      { class: isDone(step) && "done" },
      span("number", isDone(step) ? renderIcon("good") : index + 1),
      h("p", {}, step.description),
      isDone(step)
        ? span("muted", "Done")
        : renderLink(
            step.linkLabel,
            buildHref(["add", step.section]),
            step === next ? "primary" : "",
          ),
    ),
  );
  return (
    next &&
    h(
      "section",
      { class: "guide", "data-key": "guide" },
      div(
        "",
        h("h2", {}, "Get data flowing in three steps"),
        h("p", {}, "Every change is checked first, and can be undone from History."),
      ),
      h("ol", {}, steps),
    )
  );
}
