// The chat box. The conversation lives in this tab alone.

const MAX_REPLY_TOKENS = 256;

let messages = [];

async function post(path, body) {
  const response = await call(path, { ...(byId("model").value && { model: byId("model").value }), ...body });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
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
  throw new Error("The reply was cut off.");
}

// The prompt as the model read it, cut where the cache ended.
async function colouredPrompt(prompt, cached) {
  const { tokens } = await (await post("tokenize", { messages: prompt })).json();
  const spell = async (tokens) => (tokens.length ? (await (await post("detokenize", { tokens })).json()).prompt : "");
  const [reused, computed] = await Promise.all([tokens.slice(0, cached), tokens.slice(cached)].map(spell));
  return make("pre", "", make("span", "reused", reused), make("span", "computed", computed));
}

async function account(prompt, usage, headers) {
  const cached = usage?.prompt_tokens_details?.cached_tokens;
  const reuse = cached == null ? "no cached tokens reported" : `${cached} of ${usage.prompt_tokens} prompt tokens reused`;
  const where = route(headers.get("x-kvloom-prefill"), headers.get("x-kvloom-worker"));
  const text = await colouredPrompt(prompt, cached ?? 0).catch(() => "This server does not show its tokens.");
  document.querySelectorAll("details").forEach((earlier) => (earlier.open = false));
  return Object.assign(make("details", "", make("summary", "", `${reuse} · ${where}`), text), { open: true });
}

function show(...children) {
  byId("turns").append(...children);
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

async function converse(content) {
  const prompt = [...messages, { role: "user", content }];
  const reply = make("p", "assistant");
  show(make("p", "user", content), reply);
  const wishes = { stream: true, stream_options: { include_usage: true }, max_tokens: MAX_REPLY_TOKENS };
  const response = await post("v1/chat/completions", { messages: prompt, ...wishes });
  let usage;
  for await (const chunk of chunks(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    usage = chunk.usage ?? usage;
    reply.append(chunk.choices?.[0]?.delta?.content ?? "");
    show();
  }
  messages = [...prompt, { role: "assistant", content: reply.textContent }];
  show(await account(prompt, usage, response.headers));
}

byId("chat").onsubmit = async (event) => {
  event.preventDefault();
  const content = byId("message").value;
  byId("message").value = "";
  document.querySelector(".hint")?.remove();
  byId("send").disabled = byId("clear").disabled = true;
  await converse(content).catch((error) => show(make("p", "bad", error.message)));
  byId("send").disabled = byId("clear").disabled = false;
};

byId("clear").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
};
