// Formatting of times and counts. Times are in the browser's time zone unless `timeZone` is passed.

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
export const BROWSER_TIMEZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const formatterCache = new Map();

function createFormatter(options) {
  return (time, timeZone) => {
    const key = JSON.stringify([options, timeZone]);
    if (!formatterCache.has(key)) formatterCache.set(key, new Intl.DateTimeFormat("en-GB", { ...options, timeZone }));
    return formatterCache.get(key).format(new Date(time));
  };
}

export const formatMinute = createFormatter({ hour: "2-digit", minute: "2-digit" });
export const formatDay = createFormatter({ weekday: "short", day: "numeric", month: "short" });
const formatSecond = createFormatter({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
const formatDate = createFormatter({ day: "numeric", month: "short", year: "numeric" });

export function formatTimestamp(time, now, timeZone) {
  if (!time) return "";
  if (formatDate(time, timeZone) === formatDate(now, timeZone)) return formatSecond(time, timeZone);
  const day = Math.abs(new Date(time) - now) < 180 * DAY ? formatDay : formatDate;
  return `${day(time, timeZone)} ${formatSecond(time, timeZone)}`;
}

export const formatSlot = (time, timeZone) =>
  `${formatDay(time, timeZone).split(/\W/)[0]} ${formatDate(time, timeZone)} ${formatSecond(time, timeZone).replace(/:00$/, "")}`;

// Returns whether `time` has another wall-clock value in `timeZone` than in the browser's time zone.
export const differsFromLocalTime = (timeZone, time) => formatSlot(time, timeZone) !== formatSlot(time);

export const addDays = (day, days) => new Date(Date.parse(day) + days * DAY).toISOString().slice(0, 10);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatParameters = (parameters) =>
  Object.entries(parameters)
    .map(([name, text]) => `${name}=${text}`)
    .join(", ");

export function formatDuration(milliseconds) {
  if (milliseconds < 1000) return `${milliseconds < 1 ? "<1" : milliseconds} ms`;
  if (milliseconds < 10_000) return `${(milliseconds / 1000).toFixed(1)} s`;
  const countUnits = (unit, modulus = Infinity) => Math.floor((milliseconds % modulus) / unit);
  if (milliseconds < MINUTE) return `${countUnits(1000)} s`;
  if (milliseconds < HOUR) return `${countUnits(MINUTE)} min ${countUnits(1000, MINUTE)} s`;
  if (milliseconds < DAY) return `${countUnits(HOUR)} h ${countUnits(MINUTE, HOUR)} min`;
  return `${countUnits(DAY)} d ${countUnits(HOUR, DAY)} h`;
}

export function formatTimeUntil(time, now) {
  const remainingMs = new Date(time) - now;
  if (remainingMs < -10_000) return "overdue";
  return remainingMs < 1000 ? "due now" : `in ${formatDuration(remainingMs)}`;
}

export function formatRunTime(run, now) {
  return run.started ? formatDuration(new Date(run.ended ?? now) - new Date(run.started)) : "";
}
