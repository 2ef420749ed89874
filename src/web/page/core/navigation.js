// Screen URLs, and the confirmation before unsaved changes are discarded.

import { buildUrl } from "./api.js";

let hasUnsavedChanges = false;

/** @type {typeof buildUrl} */
export const buildHref = (path, query) => `#/${buildUrl(path, query)}`;

/** Navigates without confirmation. @param {string} target */
export function navigateTo(target) {
  hasUnsavedChanges = false;
  if (location.hash === target) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = target;
}

/** Renders the current screen again. */
export const reloadScreen = () => navigateTo(location.hash);

export function markUnsavedChanges() {
  hasUnsavedChanges = true;
}

export function confirmNavigation() {
  if (hasUnsavedChanges && confirm("Leave without saving your changes?")) hasUnsavedChanges = false;
  return !hasUnsavedChanges;
}

addEventListener("beforeunload", (event) => hasUnsavedChanges && event.preventDefault());
