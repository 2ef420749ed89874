// The alarms in the gateway's status, and their severities.

import { capitalize } from "../core/format.js";
import { status } from "../core/polling.js";
import { renderBadge } from "../ui/components.js";

/** @type {Record<AlarmSeverity, Severity>} */
export const DISPLAY_SEVERITIES = { info: "idle", warning: "warn", critical: "bad" };

/** Returns the alarms about the gateway's own components. Only a point's alarm has a severity. */
export const listGatewayAlarms = () => status.alarms.filter(({ severity }) => !severity);

/** `status.alarms` lists a limited number of the active alarms on points. */
export const countActiveAlarms = () => listGatewayAlarms().length + status.active_point_alarms;

/** @param {AlarmSeverity} severity */
export const renderSeverity = (severity) =>
  renderBadge(DISPLAY_SEVERITIES[severity], capitalize(severity));
