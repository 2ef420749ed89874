// Fields for scalars and lists. An unmodified field returns its initial value unchanged.

import { parseJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { formatValue } from "../core/format.js";
import {
  renderFieldset,
  renderField,
  createSelect,
  createTextArea,
  createTextInput,
} from "./controls.js";

/**
 * @typedef {object} FieldSpec
 * @property {string} label
 * @property {FormHints} [hints] For the fields that this one contains.
 * @property {Json} schema
 * @property {Json} value
 * @property {string} [example]
 * @property {string[]} [choices]
 */

/** @param {Json} schema @param {string} type */
export const allowsType = (schema, type) => [schema.type].flat().includes(type);

/**
 * Returns the values of an enum. The schema of one with documented variants is a `oneOf`.
 * @param {Json} schema
 * @returns {Json[] | undefined}
 */
export function listEnumValues(schema) {
  if (schema.type === "null") return [];
  if ("const" in schema) return [schema.const];
  const alternatives = (schema.oneOf ?? schema.anyOf)?.map(listEnumValues);
  return schema.enum ?? (alternatives?.every(Boolean) ? alternatives.flat() : undefined);
}

/**
 * Returns non-numeric text unchanged, so that the gateway's validation error names the key.
 * @param {string} inputText
 * @returns {Json}
 */
export function parseNumber(inputText) {
  if (/^-?[1-9]\d*$/.test(inputText)) return parseJson(inputText);
  return inputText !== "" && Number.isFinite(Number(inputText)) ? Number(inputText) : inputText;
}

/** @param {Json} schema @param {string} inputText */
const parseInput = (schema, inputText) =>
  allowsType(schema, "string") ? inputText : parseNumber(inputText);

/**
 * @param {FieldSpec} spec
 * @param {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} control
 * @param {(typed: string) => Json} convert
 * @param {Child} [extraControl]
 * @returns {Field}
 */
export function createSingleValueField({ label, schema, value }, control, convert, extraControl) {
  const initialValue = control.value;
  const read = () => {
    if (control.value === initialValue) return value;
    return control.value.trim() === "" ? undefined : convert(control.value.trim());
  };
  return { element: renderField(label, control, schema.description, extraControl), read };
}

/** @param {FieldSpec} spec @returns {Field} */
export function createScalarField(spec) {
  const { schema, value, example } = spec;
  const placeholder = example ? `e.g. ${example}` : (schema.default ?? undefined);
  const inputmode = schema.format?.startsWith("uint") && "numeric";
  const control = createTextInput({
    value: value === undefined ? "" : formatValue(value),
    placeholder,
    inputmode,
  });
  return createSingleValueField(spec, control, (inputText) => parseInput(schema, inputText));
}

/** A multi-line field for a condition or a template. @param {FieldSpec} spec @returns {Field} */
export const createCodeField = (spec) =>
  createSingleValueField(
    spec,
    createTextArea(spec.value ?? "", { placeholder: spec.example && `e.g. ${spec.example}` }),
    String,
  );

/** @param {FieldSpec} spec @returns {Field} */
export function createSelectField(spec) {
  const { schema, value, choices } = spec;
  const allowedValues = choices ?? listEnumValues(schema) ?? [true, false];
  const values = [...new Set([...allowedValues, value])].filter(
    (option) => option !== null && option !== undefined,
  );
  const formatOption = (/** @type {Json} */ option) =>
    typeof option === "boolean" ? ["no", "yes"][Number(option)] : String(option);
  const defaultSuffix =
    (schema.default ?? null) === null ? "" : ` (${formatOption(schema.default)})`;
  const options = [
    ["", choices ? "None" : `Default${defaultSuffix}`],
    ...values.map((option) => [String(option), formatOption(option)]),
  ];
  return createSingleValueField(spec, createSelect(options, String(value)), (selected) =>
    values.find((option) => String(option) === selected),
  );
}

/** @param {FieldSpec} spec @returns {Field} */
export function createCheckboxField({ label, schema, value }) {
  const initialValue = value ?? schema.default ?? false;
  const control = h("input", { type: "checkbox", checked: initialValue });
  return {
    element: renderField(label, control, schema.description),
    read: () => (control.checked === initialValue ? value : control.checked),
  };
}

/** @param {FieldSpec} spec @returns {Field} */
export function createListField(spec) {
  const { schema, value, example } = spec;
  const control = createTextArea([value ?? []].flat().map(formatValue).join("\n"), {
    placeholder: example && `e.g. ${example}`,
  });
  const listSpec = {
    ...spec,
    schema: { description: `${schema.description ?? ""} One per line.`.trim() },
  };
  return createSingleValueField(listSpec, control, (inputText) =>
    inputText.split(/\s*\n\s*/).map((line) => parseInput(schema.items, line)),
  );
}

/** @param {FieldSpec} spec @returns {Field} */
export function createMultiSelectField({ label, schema, value, choices }) {
  const selected = [value ?? schema.default ?? []].flat();
  const options = choices ?? listEnumValues(schema.items) ?? [];
  const checkboxes = [...new Set([...options, ...selected])].map((name) =>
    h("input", { type: "checkbox", value: name, checked: selected.includes(name) }),
  );
  const chips = div(
    "chips",
    checkboxes.map((checkbox) => h("label", {}, checkbox, checkbox.value)),
  );
  const read = () => {
    const checkedNames = checkboxes
      .filter((checkbox) => checkbox.checked)
      .map((checkbox) => checkbox.value);
    const names = [
      ...new Set([...selected.filter((name) => checkedNames.includes(name)), ...checkedNames]),
    ];
    if (String(names) === String(selected)) return value;
    return names.length === 0 && allowsType(schema, "null") ? undefined : names;
  };
  return { element: renderFieldset(label, schema.description, chips), read };
}

const SECRET_SOURCES = [
  ["", "Enter a value"],
  ["file", "From a file"],
  ["env", "From a variable"],
];

/**
 * The gateway masks a stored secret, and keeps it if the mask is sent back.
 * @param {FieldSpec} spec
 * @returns {Field}
 */
export function createSecretField({ label, schema, value = "" }) {
  const [initialSource, initialValue] =
    typeof value === "string" ? ["", value] : Object.entries(value)[0];
  const control = createTextInput({
    type: initialSource ? "text" : "password",
    value: initialValue,
    autocomplete: "new-password",
  });
  const sourceSelect = createSelect(SECRET_SOURCES, initialSource, {
    "aria-label": `Source of ${label}`,
  });
  control.onfocus = () => sourceSelect.value || control.select();
  sourceSelect.onchange = () =>
    Object.assign(control, { type: sourceSelect.value ? "text" : "password", value: "" });
  const read = () => {
    if (control.value === "") return undefined;
    return sourceSelect.value ? { [sourceSelect.value]: control.value.trim() } : control.value;
  };
  return { element: renderField(label, control, schema.description, sourceSelect), read };
}
