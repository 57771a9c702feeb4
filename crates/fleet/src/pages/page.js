// Polls the router's figures and draws them. Nothing here parses HTML, so whatever a server says stays text.

const POLL_MS = 1000;
const STALE_MS = 3000;
const GIVE_UP_MS = 10_000;
const MIN_PERIODS = 24;

const byId = (id) => document.getElementById(id);
let key = sessionStorage.getItem("kvloom-key");
let refreshedAt = Date.now();

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function call(path, body, signal) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  return fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (number) => (number < 10_000 ? Math.round(number).toLocaleString("en") : compact.format(number));
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");

function time(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

const roughTime = (seconds) => time(Math.max(1, seconds)).replace(/\.\d/, "");
const about = (text, isEstimate = true) => (isEstimate ? `≈ ${text}` : text);

const row = (...cells) => make("tr", "", ...cells.map((cell) => make("td", "", cell)));
const state = (text, isGood) => make("span", isGood ? "" : "bad", text);
const route = (prefill, decode) => (prefill ? `${prefill} → ${decode}` : decode);

function share(value, max, label) {
  return make("span", "", Object.assign(make("meter", ""), { max: max || 1, value }), label);
}

// A stack is the reused and the computed part of one period's bar.
function plot(id, stacks, top, label, period) {
  const part = (value, kind) => {
    const bar = make("i", kind);
    bar.style.height = `${(100 * value) / top}%`;
    return bar;
  };
  const bars = stacks.map(([reused, computed]) => make("div", "", part(reused, "reused"), part(computed, "computed")));
  const axis = make("p", "", make("span", "", `${time(stacks.length * period)} ago`), make("span", "", "now"));
  byId(id).replaceChildren(label, make("div", "bars", ...bars), axis);
}

function drawHistory({ history, period_s: period }) {
  const quiet = { prompt_tokens: 0, cached_tokens: 0 };
  const periods = [...Array(Math.max(0, MIN_PERIODS - history.length)).fill(quiet), ...history];
  const isEstimate = history.some((one) => one.estimated_requests);
  const rates = periods.map((one) => [one.cached_tokens / (one.prompt_tokens || 1), 0]);
  plot("hit-plot", rates, 1, about("100%", isEstimate), period);
  const top = Math.max(period, ...periods.map((one) => one.prompt_tokens));
  const stacks = periods.map((one) => [one.cached_tokens, one.prompt_tokens - one.cached_tokens]);
  plot("token-plot", stacks, top, about(count(top / period), isEstimate), period);
}

function drawTotals({ total, history, workers, held, prefill_tokens_per_s: rate }) {
  const sum = (list, name) => list.reduce((sum, one) => sum + one[name], 0);
  const lately = Object.fromEntries(Object.keys(total).map((name) => [name, sum(history, name)]));
  const tiles = {
    "hit-rate": (tally) => about(percent(tally.cached_tokens, tally.prompt_tokens), tally.estimated_requests),
    "saved-tokens": (tally) => about(count(tally.cached_tokens), tally.estimated_requests),
    "saved-time": (tally) => (rate ? about(time(tally.cached_tokens / rate)) : "–"),
    served: (tally) => count(tally.requests),
    refused: (tally) => count(tally.refused_requests),
  };
  for (const [id, write] of Object.entries(tiles)) {
    byId(id).textContent = write(lately);
    byId(id).nextSibling.textContent = `${write(total)} since the start`;
  }
  byId("refused").className = lately.refused_requests ? "bad" : "";
  const decoders = workers.filter((worker) => worker.role === "decode");
  byId("running").textContent = count(sum(decoders, "requests_in_flight"));
  byId("held").textContent = `${count(held)} in the queue`;
}

function drawWorkers({ workers }) {
  const busiest = Math.max(...workers.map((worker) => worker.requests_in_flight));
  const describe = ({ cached_tokens: cached, cache_capacity_tokens: capacity, ...worker }) =>
    row(
      worker.role === "decode" ? worker.name : `${worker.name} (${worker.role})`,
      state(worker.state === "resting" ? "circuit breaker open" : worker.state, worker.state === "up"),
      share(worker.requests_in_flight, busiest, count(worker.requests_in_flight)),
      share(cached, capacity, about(`${count(cached)} of ${count(capacity)}`, worker.estimated)),
      about(count(worker.queued_prefill_tokens), worker.queued_prefill_tokens),
      worker.prefill_tokens_per_s ? about(count(worker.prefill_tokens_per_s)) : "–",
      worker.models.join(", "),
    );
  byId("workers").replaceChildren(...workers.map(describe));
}

// Returns the status line.
async function refresh() {
  const response = await call("kvloom/live", null, AbortSignal.timeout(GIVE_UP_MS));
  const isLocked = response.status === 401;
  if (!isLocked && !response.ok) throw new Error(`The server answered ${response.status}.`);
  const figures = isLocked || (await response.json());
  byId("sign-in").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked;
  if (isLocked) return key ? "That key is not valid" : "Locked";
  [drawTotals, drawHistory, drawWorkers, drawRecent, drawChat].forEach((draw) => draw(figures));
  const up = figures.workers.filter((worker) => worker.state === "up").length;
  return `${up} of ${figures.workers.length} workers up · policy ${figures.policy}`;
}

function showStatus(text, isStale) {
  byId("status").textContent = text;
  document.body.classList.toggle("stale", isStale);
}

async function poll() {
  const status = !document.hidden && (await refresh().catch(() => null));
  if (status) {
    refreshedAt = Date.now();
    showStatus(status, false);
  }
  setTimeout(poll, POLL_MS);
}

// This has a timer of its own, because a frozen server leaves `poll` waiting.
function checkAge() {
  const age = Date.now() - refreshedAt;
  if (age > STALE_MS) showStatus(`No answer from the server for ${roughTime(age / 1000)}. These figures are stale.`, true);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot hold anything else, and neither can a key.
  key = byId("key").value.trim().replace(/[^!-~]/g, "?");
  sessionStorage.setItem("kvloom-key", key);
};

poll();
setInterval(checkAge, POLL_MS / 2);
