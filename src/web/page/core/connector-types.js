// The connector types that the gateway reports, and the page extensions that they supply.

import { getJson } from "./api.js";

/** @type {ConnectorType[]} */
export let connectorTypes = [];

export async function loadConnectorTypes() {
  ({ items: connectorTypes } = await getJson(["connector-types"]));
}

/** @param {string | undefined} name */
export const findConnectorType = (name) => connectorTypes.find((type) => type.name === name);

/** @param {string} name */
export const getTypeTitle = (name) => findConnectorType(name)?.title ?? name;

export const listPointTypes = () => connectorTypes.filter((type) => type.has_points);

/**
 * Imports the type's page extension. A type without one gets an empty extension.
 * @param {ConnectorType | undefined} type
 * @returns {Promise<PageExtension>}
 */
export const loadExtension = async (type) =>
  type?.extension ? (await import(`../${type.extension}`)).default : {};
