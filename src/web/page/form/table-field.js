// A field for a list of tables: one row for each, and a dialog that edits it.

/** @import { FieldSpec } from "./value-fields.js" */
import { div, h, setChildren } from "../core/dom.js";
import { formatValue } from "../core/format.js";
import { renderButton, renderTable } from "../ui/components.js";
import { showDialog } from "../ui/dialog.js";
import { renderIcon } from "../ui/icons.js";
import { createOffsetPager } from "../ui/panel.js";
import { dispatchInputEvent, renderFieldset } from "./controls.js";
import { createSchemaForm } from "./form.js";
import { getLabel } from "./hints.js";

const PAGE_SIZE = 25;

/**
 * The columns are `hints.columnKeys`, or else the required keys. The first one identifies a row.
 * @param {FieldSpec} spec
 * @param {string} itemName The noun for one row, such as `point`.
 * @returns {Field}
 */
export function createTableField({ label, schema, value, hints }, itemName) {
  /** @type {{required: string[], properties: Json}} */
  const { required, properties } = schema.items;
  const columnKeys = hints?.columnKeys ?? required;
  /** @type {Json[]} */
  const items = [...(value ?? [])];
  const [tableSlot, errorSlot] = [div("slot"), div("slot stack")];
  const pager = createOffsetPager(PAGE_SIZE, renderRows);

  /** @param {number} index `items.length` adds a row. */
  async function editItem(index) {
    const isNew = index === items.length;
    const form = createSchemaForm(schema.items, items[index] ?? {}, {
      primaryKeys: columnKeys,
      ...hints,
    });
    for (const key of required)
      form.getField(key)?.element.querySelector("input")?.setAttribute("required", "");
    const replaceItem = (/** @type {Json[]} */ replacements) => {
      items.splice(index, 1, ...replacements);
      setChildren(errorSlot);
      renderRows();
      dispatchInputEvent(tableSlot);
    };
    const removeItem = () => {
      replaceItem([]);
      form.element.closest("dialog")?.close();
    };
    await showDialog({
      title: `${isNew ? "Add" : "Edit"} ${itemName}`,
      body: form.element,
      submitLabel: "Done",
      onSubmit: () => {
        form.clearErrors();
        return form.checkControls() && replaceItem([form.read()]);
      },
      extraButton: !isNew && renderButton("Remove", removeItem, "destructive"),
      isWide: true,
    });
  }

  /** @param {number} index */
  const renderEditButton = (index) =>
    renderButton("Edit", () => editItem(index), "small", {
      "aria-label": `Edit ${itemName} ${index + 1}`,
    });

  /** @param {Json} item @param {string} key */
  function formatCell(item, key) {
    const cellValue = item[key] ?? properties[key].default ?? "";
    return typeof cellValue === "boolean"
      ? ["no", "yes"][Number(cellValue)]
      : formatValue(cellValue);
  }

  function renderRows() {
    // This moves to the last page if the list has shrunk.
    const pagerElement = items.length > 0 && pager.render(items.length);
    const { offset } = pager.getQuery();
    const rows = items.slice(offset, offset + PAGE_SIZE).map((item, rowIndex) => ({
      key: offset + rowIndex,
      cells: [
        ...columnKeys.map((key) => formatCell(item, key)),
        renderEditButton(offset + rowIndex),
      ],
    }));
    const columns = [...columnKeys.map((key) => getLabel(key, hints?.labels)), "|align-end"];
    setChildren(tableSlot, pagerElement && [renderTable(columns, rows), pagerElement]);
  }

  /** The row may be on another page, so its errors go below the table. @param {string | number} key */
  function getField(key) {
    const index = Number(key);
    const title = h("b", {}, formatCell(items[index], columnKeys[0]));
    const element = div("field", div("actions", title, renderEditButton(index)));
    errorSlot.append(element);
    return { element, read: () => items[index] };
  }

  function read() {
    if (!errorSlot.querySelector(".field-error")) setChildren(errorSlot);
    return items.length > 0 ? items : undefined;
  }

  renderRows();
  const addButton = renderButton(
    [renderIcon("add"), `Add ${itemName}`],
    () => editItem(items.length),
    "small",
  );
  const element = renderFieldset(label, schema.description, tableSlot, errorSlot, addButton);
  return { element, read, getField };
}
