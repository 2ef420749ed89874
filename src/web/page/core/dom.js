// Builds DOM from elements and text nodes, so that text is never parsed as HTML.

const EVENT_HANDLERS = /** @type {const} */ (["onclick", "onchange"]);
/** Attributes set by the user or by a running action, which patching must not change. */
const PRESERVED_ATTRIBUTES = ["open", "aria-busy"];

/** @param {Child} child @returns {Node[]} */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/**
 * @template {Element} T
 * @param {T} element @param {Record<string, unknown>} attributes @param {Child} children
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined)
      element.setAttribute(name, String(value));
  }
  element.append(...toNodes(children));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, unknown>} [attributes] @param {Child[]} children
 */
export const h = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Record<string, unknown>} attributes @param {Child[]} children */
export const svg = (tag, attributes, ...children) =>
  populateElement(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    attributes,
    children,
  );

/** @param {string} className @param {Child[]} children */
export const div = (className, ...children) => h("div", { class: className }, children);

/** @param {string} className @param {Child[]} children */
export const span = (className, ...children) => h("span", { class: className }, children);

/** @param {Element} parent @param {Child[]} children */
export const setChildren = (parent, ...children) => parent.replaceChildren(...toNodes(children));

/**
 * Like `setChildren`, but applies only the differences, which preserves focus and selection.
 * Elements with a `data-key` are matched by it, and others by their order.
 * @param {Element} parent @param {Child[]} children
 */
export function patchChildren(parent, ...children) {
  /** @type {Map<string, Node[]>} */
  const existingByKey = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const candidates = existingByKey.get(getNodeKey(node)) ?? [];
    existingByKey.set(getNodeKey(node), candidates);
    candidates.push(node);
  }
  const patchedNodes = toNodes(children).map((newNode) =>
    patchNode(existingByKey.get(getNodeKey(newNode))?.pop(), newNode),
  );
  for (const node of [...existingByKey.values()].flat()) parent.removeChild(node);
  let next = parent.firstChild;
  for (const node of patchedNodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} node */
const getNodeKey = (node) =>
  `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;

/** @param {Node | undefined} node @param {Node} newNode */
function patchNode(node, newNode) {
  if (!node) return newNode;
  if (!(node instanceof Element && newNode instanceof Element)) {
    if (node.nodeValue !== newNode.nodeValue) node.nodeValue = newNode.nodeValue;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name);
    if (PRESERVED_ATTRIBUTES.includes(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const name of EVENT_HANDLERS) Reflect.set(node, name, Reflect.get(newNode, name));
  patchChildren(node, [...newNode.childNodes]);
  return node;
}

let lastId = 0;
export const generateId = () => `id${++lastId}`;
