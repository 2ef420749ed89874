// Formats numbers, sizes and times for display.

/** @param {number} number */
export const formatCount = (number) => number.toLocaleString("en");

/** @param {number} number @param {string} noun */
export const pluralize = (number, noun) =>
  `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} number */
export const formatCompact = (number) =>
  number.toLocaleString("en", {
    notation: "compact",
    maximumSignificantDigits: number < 100 ? 2 : 3,
  });

/** @param {number} perSecond */
export const formatRate = (perSecond) => `${formatCompact(perSecond < 0.005 ? 0 : perSecond)}/s`;

/** @param {number} size */
export function formatBytes(size) {
  const exponent = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${Number((size / 1024 ** exponent).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

const SECONDS_PER_UNIT = Object.entries({ year: 31_536_000, day: 86_400, hour: 3600, minute: 60 });

/** @param {number} seconds */
export function formatDuration(seconds) {
  const [unit, unitSeconds] = SECONDS_PER_UNIT.find(
    ([, unitSeconds]) => seconds >= 2 * unitSeconds,
  ) ?? ["second", 1];
  return pluralize(Math.floor(seconds / unitSeconds), unit);
}

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});

/** @param {string} time */
export const formatTime = (time) => TIME_FORMAT.format(new Date(time));

/** @param {string} time */
export const formatDateTime = (time) => DATE_TIME_FORMAT.format(new Date(time));

/** @param {Json} value */
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Text that starts with a URL or a config key is unchanged. @param {string} text */
export const capitalize = (text) =>
  text.replace(/^[a-z](?=[a-z']*(?:[ ,]|$))/, (first) => first.toUpperCase());

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
