import { pollUntilAborted } from "../core/polling.js";
import { div, patchChildren } from "../core/dom.js";
import { formatCount } from "../core/format.js";
import { renderError, renderPager, renderSpinner } from "./components.js";

/**
 * Creates a region that `render` fills immediately, on `reload` and every `intervalMs`.
 * The result of a superseded request is discarded.
 * @param {AbortSignal} signal @param {() => Promise<Child>} render @param {number} [intervalMs]
 */
export function createPanel(signal, render, intervalMs) {
  const element = div("panel", renderSpinner());
  let latestRequestId = 0;
  async function reload() {
    const requestId = ++latestRequestId;
    const content = await render().catch(renderError);
    if (requestId === latestRequestId) patchChildren(element, content);
  }
  queueMicrotask(reload);
  if (intervalMs) pollUntilAborted(signal, intervalMs, reload);
  return { element, reload };
}

/** Tracks cursor-based pagination. @param {() => unknown} reload */
export function createPageCursor(reload) {
  /** @type {(string | number)[]} */
  let cursorStack = [];
  const createMoveHandler = (/** @type {typeof cursorStack} */ newStack) => () => {
    cursorStack = newStack;
    return reload();
  };
  return {
    getCursor: () => cursorStack.at(-1),
    getLabel: () => `Page ${cursorStack.length + 1}`,
    reset: createMoveHandler([]),
    getPreviousHandler: () => cursorStack.length > 0 && createMoveHandler(cursorStack.slice(0, -1)),
    getNextHandler: (/** @type {string | number | null} */ next) =>
      next !== null && createMoveHandler([...cursorStack, next]),
  };
}

/** Tracks offset-based pagination. @param {number} pageSize @param {() => unknown} reload */
export function createOffsetPager(pageSize, reload) {
  let offset = 0;
  const createMoveHandler = (/** @type {number} */ newOffset) => () => {
    offset = newOffset;
    return reload();
  };
  return {
    getQuery: () => ({ offset, limit: pageSize }),
    reset: createMoveHandler(0),
    /** Moves to the last page if the list has shrunk. @param {number} total At least 1. */
    render(total) {
      const lastOffset = Math.floor((total - 1) / pageSize) * pageSize;
      if (offset > lastOffset) createMoveHandler(lastOffset)();
      const [first, last] = [offset + 1, Math.min(offset + pageSize, total)].map(formatCount);
      return renderPager(
        `${first}–${last} of ${formatCount(total)}`,
        offset > 0 && createMoveHandler(offset - pageSize),
        offset < lastOffset && createMoveHandler(offset + pageSize),
      );
    },
  };
}
