// Access to an input that has a point driver: its live values, schemas and profiles.

import { getJson } from "../core/api.js";
import { getOwnProperty, loadSchemas } from "../core/config.js";
import { findConnectorType, loadExtension } from "../core/connector-types.js";
import { status } from "../core/polling.js";

/** @param {string} inputName */
const findInputType = (inputName) =>
  findConnectorType(getOwnProperty(status.inputs, inputName)?.type);

/** @param {string} inputName */
export const hasPoints = (inputName) => Boolean(findInputType(inputName)?.has_points);

export const listPointInputs = () => Object.keys(status.inputs).filter(hasPoints);

/** @param {string} name @returns {Promise<PointInput>} */
export async function loadPointInput(name) {
  const type = findInputType(name);
  if (!type?.has_points) throw new Error(`There is no input \`${name}\` with points.`);
  return { name, type, extension: await loadExtension(type) };
}

/** Returns the API path of one of the input's endpoints. @param {PointInput} input @param {string} endpoint */
export const getEndpointPath = (input, endpoint) => [input.type.name, input.name, endpoint];

/**
 * @param {PointInput} input
 * @param {{device?: string, search?: string, offset?: number, limit: number}} query
 * @returns {Promise<LiveValues>}
 */
export const fetchValues = (input, query) => getJson(getEndpointPath(input, "values"), { query });

/** @param {PointInput} input @returns {Promise<Json>} */
export const loadDeviceSchema = async ({ type }) =>
  (await loadSchemas())[`input.${type.name}`].properties.devices.additionalProperties;

/** @param {PointInput} input @returns {Promise<Json>} */
export const loadPointSchema = async (input) =>
  (await loadDeviceSchema(input)).properties.points.items;

/**
 * Returns the driver's built-in profiles and the config's profiles, by name.
 * @param {PointInput} input
 * @param {ConfigSnapshot} snapshot
 * @returns {Promise<Record<string, Json>>}
 */
export async function loadProfiles({ type }, snapshot) {
  /** @type {{items: {name: string, config: Json}[]}} */
  const { items } = await getJson([type.name, "profiles"]);
  return {
    ...Object.fromEntries(items.map(({ name, config }) => [name, config])),
    ...snapshot.config.profiles,
  };
}
