// Polls the router's figures and draws them. Nothing here parses HTML, so whatever a server says stays text.

const POLL_MS = 1000;
const MIN_PERIODS = 24;

const byId = (id) => document.getElementById(id);
let key = sessionStorage.getItem("kvloom-key");

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function call(path, body) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  return fetch(path, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (number) => (number < 10_000 ? Math.round(number).toLocaleString("en") : compact.format(number));
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");

function time(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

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
  plot("hit-plot", periods.map((one) => [one.cached_tokens / (one.prompt_tokens || 1), 0]), 1, "100%", period);
  const top = Math.max(period, ...periods.map((one) => one.prompt_tokens));
  const stacks = periods.map((one) => [one.cached_tokens, one.prompt_tokens - one.cached_tokens]);
  plot("token-plot", stacks, top, count(top / period), period);
}

function drawTotals({ total, workers, held, prefill_tokens_per_s: rate }) {
  const decoders = workers.filter((worker) => worker.role === "decode");
  byId("hit-rate").textContent = percent(total.cached_tokens, total.prompt_tokens);
  byId("saved-tokens").textContent = count(total.cached_tokens);
  byId("saved-time").textContent = rate ? `≈ ${time(total.cached_tokens / rate)}` : "–";
  byId("served").textContent = count(total.requests);
  byId("running").textContent = `${count(decoders.reduce((sum, one) => sum + one.requests_in_flight, 0))} · ${count(held)}`;
}

function drawWorkers({ workers, chat }) {
  const busiest = Math.max(...workers.map((worker) => worker.requests_in_flight));
  const describe = ({ cached_tokens: cached, cache_capacity_tokens: capacity, ...worker }) =>
    row(
      worker.role === "decode" ? worker.name : `${worker.name} (${worker.role})`,
      state(worker.state, worker.state === "up"),
      share(worker.requests_in_flight, busiest, count(worker.requests_in_flight)),
      share(cached, capacity, `${count(cached)} of ${count(capacity)}`),
      count(worker.queued_prefill_tokens),
      worker.prefill_tokens_per_s ? count(worker.prefill_tokens_per_s) : "–",
      worker.models.join(", "),
    );
  byId("workers").replaceChildren(...workers.map(describe));
  byId("chat").parentElement.hidden = !chat;
  const models = [...new Set(workers.flatMap((worker) => worker.models))];
  const menu = byId("model");
  if (String(models) !== String([...menu.options].map((option) => option.value))) {
    menu.replaceChildren(...models.map((model) => new Option(model, model)));
    menu.hidden = models.length < 2;
  }
}

function drawRecent({ recent }) {
  const describe = (one) =>
    row(
      `${time(Math.max(1, one.age_s)).replace(/\.\d/, "")} ago`,
      route(one.prefill_worker, one.worker),
      `${one.estimated ? "≈ " : ""}${count(one.cached_tokens)} of ${count(one.prompt_tokens)}`,
      one.outcome === "served" ? one.miss : state(one.outcome, false),
      one.first_token_s === null ? "–" : time(one.first_token_s),
    );
  byId("recent").replaceChildren(...recent.map(describe));
}

async function refresh() {
  const response = await call("kvloom/live");
  const isLocked = response.status === 401;
  byId("sign-in").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked;
  if (isLocked) return key ? "That key is not valid" : "Locked";
  const figures = await response.json();
  [drawTotals, drawHistory, drawWorkers, drawRecent].forEach((draw) => draw(figures));
  const up = figures.workers.filter((worker) => worker.state === "up").length;
  return `${up} of ${figures.workers.length} workers up · policy ${figures.policy}`;
}

async function poll() {
  if (!document.hidden) byId("status").textContent = await refresh().catch(() => "The server does not answer");
  setTimeout(poll, POLL_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot hold anything else, and neither can a key.
  key = byId("key").value.trim().replace(/[^!-~]/g, "?");
  sessionStorage.setItem("kvloom-key", key);
};

poll();
