// Polls a changing set of queries, and caches their responses.

const POLL_INTERVAL_MS = 1000;
const RESPONSE_TIMEOUT_MS = 8000;
// The longest chain of queries: the health, a run, its value, and the plot of values.
const MAX_FOLLOW_UPS = 3;

// Response lifetimes: one poll; until a run is created, starts or ends, or five seconds pass; or unlimited.
export const LIVE = 0;
export const UNTIL_CHANGED = 5000;
export const FIXED = Infinity;

export class Poller {
  // The latest response or error for each key. `outage` is the error message if the backend is unreachable.
  data = {};
  errors = {};
  outage = "";
  isUnresponsive = false;
  // For each key: the query that was sent, the expiry time of its response, and the scheduler's state version.
  #cacheInfo = {};
  #pollQueue = Promise.resolve();
  #isPollQueued = false;
  #isClosed = false;
  #timer;

  // `getQueries` returns {key: [query, lifetime]}. `sendRequests` resolves to the replies to a list of queries.
  constructor({ sendRequests, timeoutMessage, getQueries, shouldPoll, onChange }) {
    Object.assign(this, { sendRequests, timeoutMessage, getQueries, shouldPoll, onChange });
  }

  close() {
    this.#isClosed = true;
  }

  // Returns whether the cached response or error for `key` belongs to the current query.
  isCurrent(key) {
    return this.#cacheInfo[key]?.query === JSON.stringify(this.getQueries()[key]?.[0]);
  }

  evict(...keys) {
    for (const key of keys) for (const store of [this.data, this.errors, this.#cacheInfo]) delete store[key];
  }

  expire() {
    for (const cacheInfo of Object.values(this.#cacheInfo)) cacheInfo.until = 0;
  }

  // Polls run one at a time, so that they do not accumulate on a busy kernel.
  refresh() {
    if (!this.#isPollQueued) {
      this.#isPollQueued = true;
      this.#pollQueue = this.#pollQueue.then(() => this.#poll()).catch(console.error);
    }
    return this.#pollQueue;
  }

  async #poll() {
    this.#isPollQueued = false;
    clearTimeout(this.#timer);
    const start = performance.now();
    const timeoutTimer = setTimeout(() => {
      this.outage ||= this.timeoutMessage;
      this.onChange();
    }, RESPONSE_TIMEOUT_MS);
    try {
      await this.#fetch(start, true);
      // The responses may have added queries or invalidated other responses.
      for (let round = 0; round < MAX_FOLLOW_UPS && !this.isUnresponsive; round++) await this.#fetch(start, false);
    } catch (error) {
      Object.assign(this, { outage: error.message, isUnresponsive: false });
    }
    clearTimeout(timeoutTimer);
    // Back off when responses are slow, to limit the load on the scheduler.
    this.#scheduleRefresh(Math.min(POLL_INTERVAL_MS + 2 * (performance.now() - start), 5 * POLL_INTERVAL_MS));
    this.onChange();
  }

  #scheduleRefresh(delay) {
    if (this.#isClosed) return;
    this.#timer = setTimeout(
      () => (this.shouldPoll() ? this.refresh() : this.#scheduleRefresh(POLL_INTERVAL_MS)),
      delay,
    );
  }

  async #fetch(now, includeLive) {
    const version = String(this.data.health?.version);
    const due = Object.entries(this.getQueries()).filter(([key, [, lifetime]]) => {
      const cacheInfo = this.#cacheInfo[key];
      if (!this.isCurrent(key) || cacheInfo.lifetime !== lifetime) return true;
      if (lifetime === LIVE) return includeLive;
      return now >= cacheInfo.until || (lifetime === UNTIL_CHANGED && cacheInfo.version !== version);
    });
    if (!due.length) return;
    const replies = await this.sendRequests(due.map(([, [query]]) => query));
    this.isUnresponsive = Boolean(replies[0].is_unresponsive);
    this.outage = this.isUnresponsive ? replies[0].error : "";
    if (this.isUnresponsive) return;
    const currentQueries = this.getQueries();
    due.forEach(([key, [query, lifetime]], index) => {
      if (JSON.stringify(query) !== JSON.stringify(currentQueries[key]?.[0])) return;
      const { response, error } = replies[index] ?? replies[0];
      [this.data[key], this.errors[key]] = [response, error];
      const until = now + (error ? Math.min(lifetime, UNTIL_CHANGED) : lifetime);
      this.#cacheInfo[key] = { query: JSON.stringify(query), lifetime, until, version };
    });
    this.onChange();
  }
}
