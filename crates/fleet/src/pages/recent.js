// The table of recent requests, and the meaning of each word in it.

const MEANINGS = {
  cancelled: "The client left before the reply's end, or flow control evicted the request.",
  rejected: "The worker answered that the request is invalid, or that it is too busy.",
  failed: "The worker returned a server error or broke the connection. The request may have been retried on another.",
  refused: "The router's own error: 429 if its queue is full, 503 if no worker is up or it is out of capacity, else a bad request.",
  none: "The whole prompt was expected to be cached.",
  new: "No worker had seen these tokens, such as the latest message, so they had to be computed.",
  rewritten: "The client changed earlier messages or the system prompt, so all that follows was computed again.",
  evicted: "A worker had these tokens and dropped them to make room. More cache would help.",
  "routed-away": "Another worker had these tokens, but it was too busy or the policy ignores caches.",
  "stale-index": "The router expected these tokens on this worker, which no longer had them.",
  "pull-failed": "These tokens were to be fetched from another worker, and did not arrive.",
  pulled: "Tokens were fetched from another worker's cache, and count as reused.",
  loaded: "Tokens were loaded from the worker's disk or host memory, and count as reused.",
};

const result = ({ outcome }) => (outcome === "abandoned" ? "cancelled" : outcome);
// A worker that has computed nothing has missed nothing.
const miss = (one) => (one.outcome === "served" || one.first_token_s !== null ? one.miss : null);

function drawRecent({ recent }) {
  const describe = (one) =>
    row(
      `${roughTime(one.age_s)} ago`,
      state(one.status >= 300 ? `${result(one)} ${one.status}` : result(one), /served|cancelled/.test(result(one))),
      miss(one) ? about(`${count(one.cached_tokens)} of ${count(one.prompt_tokens)}`, one.estimated) : "–",
      miss(one) ?? "–",
      one.first_token_s === null ? "–" : time(one.first_token_s),
      route(one.prefill_worker, one.worker) ?? "–",
    );
  byId("recent").replaceChildren(...recent.map(describe));
  const shown = new Set(recent.flatMap((one) => [result(one), miss(one)]));
  const meanings = Object.entries(MEANINGS).filter(([word]) => shown.has(word));
  byId("meanings").replaceChildren(...meanings.map(([word, text]) => make("li", "", make("b", "", word), `: ${text}`)));
}
