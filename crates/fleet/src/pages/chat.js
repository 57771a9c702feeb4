// The chat box. The conversation lives in this tab alone.

// The log follows a reply only for a reader who is within this many pixels of its end.
const FOLLOW_PX = 40;
// At the usual default of 1, small models ramble.
const TEMPERATURE = 0.3;

let messages = [];

// The chosen model stays in the menu while no worker lists it, so that a conversation never changes model unasked.
function drawChat({ workers, chat, pooling_models: pooling }) {
  byId("chat").parentElement.hidden = !chat;
  const menu = byId("model");
  const chosen = menu.value;
  const generating = workers.flatMap((worker) => worker.models).filter((model) => !pooling.includes(model));
  const models = [...new Set([...generating, chosen].filter(Boolean))];
  if (String(models) === String([...menu.options].map((option) => option.value))) return;
  menu.replaceChildren(...models.map((model) => new Option(model, model, false, model === chosen)));
  menu.hidden = models.length < 2;
}

async function post(path, body, signal) {
  const response = await call(path, body, signal);
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? reply.message ?? `The server answered ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece, rest = ""; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection closed before the reply's end.");
}

// The prompt as the model read it, cut where the cache ended. The engines' routes for this differ a little: llama.cpp
// tokenizes no messages, and each has its own name for the text.
async function colouredPrompt({ model, messages }, cached, signal) {
  const ask = async (path, body) => (await post(path, { model, ...body }, signal)).json();
  let { tokens } = await ask("tokenize", { messages });
  if (!tokens.length) {
    const { prompt } = await ask("apply-template", { messages });
    ({ tokens } = await ask("tokenize", { content: prompt, add_special: true }));
  }
  const spell = async (tokens) => {
    const reply = tokens.length ? await ask("detokenize", { tokens, skip_special_tokens: false }) : { prompt: "" };
    return reply.prompt ?? reply.text ?? reply.content;
  };
  const [reused, computed] = await Promise.all([tokens.slice(0, cached), tokens.slice(cached)].map(spell));
  return make("pre", "", make("span", "reused", reused), make("span", "computed", computed));
}

async function showReuse(request, usage, headers, signal) {
  const cached = usage?.prompt_tokens_details?.cached_tokens;
  const reuse = cached == null ? "no cached tokens reported" : `${cached} of ${usage.prompt_tokens} prompt tokens reused`;
  const where = route(headers.get("x-kvloom-prefill"), headers.get("x-kvloom-worker"));
  const text = await colouredPrompt(request, cached ?? 0, signal).catch(() => make("p", "note", "The prompt's tokens are not available."));
  changeLog((log) => {
    log.querySelectorAll("details").forEach((earlier) => (earlier.open = false));
    log.append(Object.assign(make("details", "", make("summary", "", `${reuse} · ${where}`), text), { open: true }));
  });
  text.scrollTop = (text.querySelector(".computed")?.offsetTop ?? 0) - text.clientHeight / 2;
}

function changeLog(change) {
  const log = byId("turns");
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PX;
  change(log);
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

const show = (className, text) => changeLog((log) => log.append(make("p", className, text)));

// Writes the reply into the elements `reasoning` and `answer` as it arrives.
async function streamReply(request, reasoning, answer, signal) {
  const options = { temperature: TEMPERATURE, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", { ...request, ...options }, signal);
  let usage;
  for await (const chunk of chunks(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    usage = chunk.usage ?? usage;
    const { delta, finish_reason: finish } = chunk.choices?.[0] ?? {};
    changeLog(() => {
      reasoning.textContent += delta?.reasoning ?? delta?.reasoning_content ?? "";
      answer.textContent += delta?.content ?? "";
    });
    if (finish === "length") show("note", "Cut off: the reply reached the server's limit on tokens.");
  }
  await showReuse(request, usage, response.headers, signal);
}

// Returns whether the turn has joined the conversation, as it does if it was answered, or stopped part-way.
async function converse(content, signal) {
  const request = { model: byId("model").value || undefined, messages: [...messages, { role: "user", content }] };
  const [reasoning, answer] = [make("p", "reasoning"), make("p", "assistant")];
  byId("turns").append(make("p", "user", content), reasoning, answer);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  try {
    await streamReply(request, reasoning, answer, signal);
  } catch (error) {
    show(signal.aborted ? "note" : "bad", signal.aborted ? "Stopped." : error.message);
    if (!signal.aborted) return false;
  }
  if (answer.textContent) messages = [...request.messages, { role: "assistant", content: answer.textContent }];
  return Boolean(answer.textContent);
}

function setBusy(isBusy) {
  byId("send").hidden = byId("send").disabled = byId("clear").disabled = isBusy;
  byId("stop").hidden = !isBusy;
}

byId("chat").onsubmit = async (event) => {
  event.preventDefault();
  const [input, stopper] = [byId("message"), new AbortController()];
  const content = input.value;
  input.value = "";
  byId("turns").querySelector(".hint")?.remove();
  byId("stop").onclick = () => stopper.abort();
  setBusy(true);
  if (!(await converse(content, stopper.signal))) input.value ||= content;
  setBusy(false);
};

byId("clear").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
};
