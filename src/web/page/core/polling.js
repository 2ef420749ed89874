// Polls the gateway. Polling is suspended while the tab is hidden.

import { getJson } from "./api.js";

const STATUS_INTERVAL_MS = 1000;
/** A request over a disconnected cable hangs instead of failing. */
const STATUS_TIMEOUT_MS = 10_000;

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function waitUntilVisible() {
  while (document.hidden) {
    await new Promise((resolve) =>
      document.addEventListener("visibilitychange", resolve, { once: true }),
    );
  }
}

/**
 * Calls `poll` every `intervalMs` until `signal` aborts.
 * @param {AbortSignal} signal
 * @param {number} intervalMs
 * @param {() => Promise<unknown>} poll
 */
export async function pollUntilAborted(signal, intervalMs, poll) {
  for (;;) {
    await sleep(intervalMs);
    await waitUntilVisible();
    if (signal.aborted) return;
    await poll();
  }
}

/** Runs `action` `delayMs` after the last call. @param {() => unknown} action */
export function debounce(action, delayMs = 200) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delayMs);
  };
}

/** @type {Status} */
export let status;
/** The error of the last status request, if it failed. @type {unknown} */
export let statusError;
const statusEvents = new EventTarget();

export async function refreshStatus() {
  try {
    [status, statusError] = [
      await getJson(["status"], { timeoutMs: STATUS_TIMEOUT_MS }),
      undefined,
    ];
  } catch (error) {
    statusError = error;
  }
  statusEvents.dispatchEvent(new Event("status"));
}

/** Calls `load` until it succeeds. @param {() => Promise<unknown>} load */
export async function retryUntilLoaded(load) {
  for (;;) {
    try {
      return await load();
    } catch {
      await sleep(STATUS_INTERVAL_MS);
    }
  }
}

/** Resolves when the first status has been received. */
export async function startStatusPolling() {
  for (await refreshStatus(); !status; await refreshStatus()) await sleep(STATUS_INTERVAL_MS);
  pollUntilAborted(new AbortController().signal, STATUS_INTERVAL_MS, refreshStatus);
}

/**
 * Calls `render` immediately and after every status request.
 * @param {AbortSignal | undefined} signal
 * @param {() => void} render
 */
export function watchStatus(signal, render) {
  statusEvents.addEventListener("status", render, { signal });
  render();
}
