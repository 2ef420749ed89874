import { div, h } from "../core/dom.js";
import { formatBytes } from "../core/format.js";

/** A control character other than a tab or a line break. */
const BINARY_PATTERN = /(?![\t\n\r])\p{Cc}/u;

/** A binary frame can happen to be valid UTF-8. @param {MessageContent} content */
const isBinary = ({ payload, encoding }) => encoding === "base64" || BINARY_PATTERN.test(payload);

/**
 * Returns a text payload unchanged, and a binary one in hex.
 * @param {MessageContent} content
 * @param {number} [maxLength] In characters of text, or in bytes.
 */
export function formatPayload(content, maxLength) {
  const { payload, encoding } = content;
  if (!isBinary(content)) return payload.slice(0, maxLength);
  const bytes =
    encoding === "base64"
      ? Array.from(atob(payload).slice(0, maxLength), (character) => character.charCodeAt(0))
      : [...new TextEncoder().encode(payload).subarray(0, maxLength)];
  return bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
}

/** @param {MessageContent} content */
export const renderPayload = (content) => [
  h("pre", { class: "payload" }, formatPayload(content) || "(empty)"),
  (content.truncated || isBinary(content)) &&
    h(
      "p",
      { class: "help" },
      isBinary(content) && "Binary, shown as hex. ",
      content.truncated && `Truncated; the full size is ${formatBytes(content.size)}.`,
    ),
];

/** @param {MessageContent["headers"]} headers */
export const renderHeaders = (headers) =>
  div(
    "headers",
    Object.entries(headers).map(([name, values]) =>
      div("", h("b", {}, name), ": ", values.join(", ")),
    ),
  );

/** @param {MessageContent} content */
export const renderMessage = (content) => [renderPayload(content), renderHeaders(content.headers)];
