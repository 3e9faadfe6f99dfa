"use strict";
// All text from the server or the model enters the page as text nodes, never as markup.

const STAGES = ["intake", "queue", "prefill", "hand_off", "decode"];
const CHART = { seconds: 120, left: 52, width: 468, top: 8, height: 106 };

const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const stageName = (stage) => stage.replace("_", "-");

function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${+(seconds * 1e3).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Each part is [class, amount, tooltip].
function bar(parts, whole) {
  return element("div", "bar", ...parts.map(([className, amount, title]) => {
    const part = Object.assign(element("i", className), { title });
    part.style.width = `${(100 * amount) / whole}%`;
    return part;
  }));
}

function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  return fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

// Watching

function drawChart(svg, values, format, least) {
  const { seconds, left, width, top, height } = CHART;
  const peak = Math.max(least, ...values), unit = 10 ** Math.floor(Math.log10(peak));
  const ceiling = Math.ceil(peak / unit) * unit, step = width / seconds, base = top + height;
  svg.replaceChildren(
    ...[0, 0.5, 1].flatMap((share) => [
      shape("line", { x1: left, x2: left + width, y1: base - share * height, y2: base - share * height }),
      shape("text", { x: left - 6, y: base - share * height + 3, "text-anchor": "end" }, format(share * ceiling)),
    ]),
    shape("text", { x: left, y: base + 13 }, "2 minutes ago"),
    shape("text", { x: left + width, y: base + 13, "text-anchor": "end" }, "now"),
    ...values.flatMap((value, index) => {
      const tall = (height * value) / ceiling, x = left + width - (values.length - index) * step;
      return value ? [shape("rect", { x, y: base - tall, width: step - 0.8, height: tall })] : [];
    }),
  );
}

function tier(name, blocks, tokensPerBlock) {
  const whole = sum(Object.values(blocks));
  if (!whole) return "";
  const parts = ["active", "cached"].map((state) => [state, blocks[`${state}_blocks`], `${blocks[`${state}_blocks`]} blocks`]);
  const held = `${count((whole - blocks.free_blocks) * tokensPerBlock)} tokens`;
  return element("div", "tier", element("small", "", name), bar(parts, whole), element("small", "", held));
}

function workerNode(worker, slots) {
  const where = [worker.host, worker.device, `${worker.running} running`, `${worker.waiting} waiting`];
  return element(
    "div", "node",
    element("span", `badge ${worker.state}`, worker.state),
    element("b", "", worker.id),
    element("small", "", where.filter(Boolean).join(" · ")),
    ...(slots ? ["device", "host"].map((name) => tier(name, slots[name], slots.tokens_per_block)) : []),
    worker.problem ? element("small", "error", worker.problem) : "",
    worker.last_exit ? element("small", "", `Last exit: ${worker.last_exit}`) : "",
  );
}

function requestRow(entry, longest) {
  const stages = Object.entries(entry.stages_s).map(([stage, s]) => [stage, s, `${stageName(stage)}: ${duration(s)}`]);
  const cells = [
    entry.request_id ?? entry.id,
    ...[entry.prompt_tokens, entry.cached_tokens, entry.completion_tokens].map(count),
    entry.outcome === "success" ? duration(sum(Object.values(entry.stages_s))) : entry.outcome,
    bar(stages, longest),
  ];
  const row = element("tr", entry.outcome, ...cells.map((cell) => element("td", "", cell)));
  row.title = `${entry.id} on ${Object.values(entry.workers).join(" and ")}`;
  return row;
}

function draw(status) {
  const { now, seconds, workers, requests } = status;
  const figures = {
    model: status.model,
    output: count(now.generation_tokens_per_s),
    input: count(now.prompt_tokens_per_s),
    ttft: duration(now.ttft_p50_s),
    ttft90: duration(now.ttft_p90_s),
    gap: duration(now.inter_token_p50_s),
  };
  for (const [id, text] of Object.entries(figures)) $(id).textContent = text;
  drawChart($("throughput"), seconds.map((each) => each.generation_tokens_per_s), count, 10);
  drawChart($("latency"), seconds.map((each) => each.ttft_p50_s ?? 0), duration, 0.01);

  const node = (title, note) => element("div", "node", title, element("small", "", note));
  $("orchestrators").replaceChildren(...status.orchestrators.map((each) => node(element("b", "", each.id), each.host)));
  $("pairs").replaceChildren(...status.pairs.map((pair) =>
    node(`${pair.from} → ${pair.to}`, `${pair.transport} · ${size(pair.bytes)} at ${size(pair.bytes_per_s)}/s`)));
  for (const role of ["context", "generation"]) {
    $(role).replaceChildren(...workers.filter((worker) => worker.role === role).map((worker) =>
      workerNode(worker, status.slots.find((slots) => slots.id === worker.id))));
  }
  const longest = Math.max(...requests.map((entry) => sum(Object.values(entry.stages_s))));
  $("requests").replaceChildren(...requests.map((entry) => requestRow(entry, longest)));
}

function showHealth(problem) {
  Object.assign($("health"), { textContent: problem ?? "healthy", className: `badge ${problem ? "lost" : "ready"}` });
}

async function refresh() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(15000) });
    const reply = await response.json(), locked = response.status === 401;
    [$("login").hidden, $("main").hidden] = [!locked, locked];
    if (response.ok) draw(reply);
    if (locked) showHealth(sessionStorage.getItem("key") ? "wrong key" : "locked");
    else showHealth(response.ok ? reply.problem : reply.error.message);
  } catch {
    showHealth("the server does not answer");
  }
}

// Chatting

let messages = [], answering = null;

async function* events(response) {
  let rest = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function ask(content) {
  const history = messages, turn = { role: "user", content };
  const reasoning = element("small", ""), answer = element("span", "");
  const bubble = element("p", "assistant", reasoning, answer);
  $("turns").append(element("p", "user", content), bubble);
  answering = new AbortController();
  $("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ messages: [...history, turn], stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: answering.signal });
    for await (const event of response.ok ? events(response) : [await response.json()]) {
      if (event.error) throw new Error(event.error.message);
      reasoning.append(event.choices[0]?.delta.reasoning_content ?? "");
      answer.append(event.choices[0]?.delta.content ?? "");
      $("turns").scrollTop = $("turns").scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") bubble.append(element("div", "error", error.message));
  }
  if (answer.textContent) history.push(turn, { role: "assistant", content: answer.textContent });
  answering = null;
  $("send").textContent = "Send";
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  if ($("question").value.trim()) ask($("question").value);
  $("question").value = "";
};

$("clear").onclick = () => {
  answering?.abort();
  messages = [];
  $("turns").replaceChildren();
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.replace(/[^!-~]/g, ""));  // What a header can hold.
  refresh();
};

$("stages").append(...STAGES.flatMap((stage) => [element("i", stage), stageName(stage)]));
(async () => {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
})();
