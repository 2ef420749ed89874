// A field for a point reference, `input/device/point`, and the dialog that fills it.

/** @import { FieldSpec } from "../form/value-fields.js" */
import { div, setChildren } from "../core/dom.js";
import { debounce } from "../core/polling.js";
import {
  createSelect,
  createTextInput,
  dispatchInputEvent,
  renderField,
} from "../form/controls.js";
import { createSingleValueField } from "../form/value-fields.js";
import { renderButton, renderEmptyState, renderTable } from "../ui/components.js";
import { showDialog } from "../ui/dialog.js";
import { createOffsetPager, createPanel } from "../ui/panel.js";
import { fetchValues, listPointInputs, loadPointInput } from "./input.js";
import { renderReading } from "./reading.js";

const PAGE_SIZE = 20;
const POLL_INTERVAL_MS = 1000;

/**
 * Lists the existing points with their live values, and resolves to the selected reference.
 * @param {string} currentReference Its input is shown first.
 * @param {boolean} allowsWildcard Offers `input/+/point` too.
 * @returns {Promise<string | undefined>}
 */
async function pickPoint(currentReference, allowsWildcard) {
  const controller = new AbortController();
  const inputSelect = createSelect(listPointInputs(), currentReference.split("/")[0]);
  const deviceSelect = createSelect([]);
  const searchInput = createTextInput({ type: "search" });
  const pager = createOffsetPager(PAGE_SIZE, () => reload());
  /** @type {string | undefined} */
  let selectedReference;

  /** @param {string} label @param {string[]} segments */
  function renderSelectButton(label, segments, variant = "small") {
    const reference = segments.join("/");
    const selectReference = () => {
      selectedReference = reference;
      element.closest("dialog")?.close();
    };
    return renderButton(label, selectReference, variant, { "aria-label": `Select ${reference}` });
  }

  /** @returns {Promise<Child>} */
  async function renderPage() {
    const inputName = inputSelect.value;
    if (!inputName) return renderEmptyState("points", "No input with points yet", "Add one first.");
    const { devices, total, points } = await fetchValues(await loadPointInput(inputName), {
      device: deviceSelect.value,
      search: searchInput.value.trim(),
      ...pager.getQuery(),
    });
    if (deviceSelect.length === 0 && inputName === inputSelect.value)
      deviceSelect.append(
        new Option("All", ""),
        ...devices.map(({ name }) => new Option(name, name)),
      );
    if (total === 0)
      return renderEmptyState(
        "points",
        "No matching points",
        "Choose another input, or change the search.",
      );
    const rows = points.map((point) => ({
      key: `${point.device}/${point.name}`,
      cells: [
        `${point.device}/${point.name}`,
        renderReading(point),
        div(
          "actions",
          allowsWildcard &&
            renderSelectButton("All devices", [inputName, "+", point.name], "small subtle"),
          renderSelectButton("Select", [inputName, point.device, point.name]),
        ),
      ],
    }));
    return [
      renderTable(["Point|name", "Value|number value", "|align-end"], rows),
      pager.render(total),
    ];
  }
  const { element, reload } = createPanel(controller.signal, renderPage, POLL_INTERVAL_MS);
  inputSelect.onchange = () => {
    setChildren(deviceSelect);
    pager.reset();
  };
  deviceSelect.onchange = pager.reset;
  searchInput.oninput = debounce(pager.reset);
  const toolbar = div(
    "toolbar",
    renderField("Input", inputSelect),
    renderField("Device", deviceSelect),
    renderField("Search", searchInput),
  );
  await showDialog({
    title: "Choose a point",
    body: [toolbar, element],
    onSubmit: () => false,
    isWide: true,
  });
  controller.abort();
  return selectedReference;
}

/** @param {FieldSpec} spec @returns {Field} */
export function createPointField(spec) {
  const control = createTextInput({ value: spec.value, placeholder: "input/device/point" });
  async function fillFromPicker() {
    const reference = await pickPoint(control.value, spec.schema.format === "point-pattern");
    if (!reference) return;
    control.value = reference;
    dispatchInputEvent(control);
  }
  return createSingleValueField(spec, control, String, renderButton("Choose", fillFromPicker));
}
