import { forgetKey, get, hasKey, setKey } from "./api.js";
import { drawChart } from "./charts.js";
import { startChat } from "./chat.js";
import { byId, count, duration, say } from "./dom.js";
import { showNodes } from "./nodes.js";
import { showRequests } from "./requests.js";

const REFRESH_MS = 1000;
const main = document.querySelector("main");

async function watch() {
  for (;;) {
    try {
      if (!document.hidden || main.hidden) show(...(await Promise.all([get("cluster"), get("cluster/activity")])));
    } catch (error) {
      if (error.status === 401) return askForKey(hasKey() ? "That key was refused." : "");
      showState("bad", "No answer from the master");
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

function show(cluster, activity) {
  main.hidden = false;
  const serving = cluster.nodes.filter((node) => !node.draining).length;
  showState(serving ? "good" : "bad", `${serving || "No"} ${serving > 1 ? "nodes" : "node"}`);
  say("model", cluster.model);
  showFigures(activity);
  showNodes(cluster);
  showRequests(activity.requests);
  showCharts(activity);
}

// They reach back to the oldest token, in whole minutes.
function showCharts({ slots, slot_s: slotSeconds, limits }) {
  const age = slots.toReversed().findLastIndex((slot) => slot.tokens) * slotSeconds;
  const shown = slots.slice(-1 - (60 * Math.max(1, Math.ceil(age / 60))) / slotSeconds);
  for (const name of ["ttft", "itl"]) {
    drawChart(byId(`${name}-chart`), shown.map((slot) => slot[`${name}_s`]), slotSeconds, limits[`${name}_s`]);
  }
}

function showFigures({ last_minute: minute, limits }) {
  const judged = minute.met + minute.missed;
  say("within", judged ? `${Math.floor((100 * minute.met) / judged)}%` : "–");
  say("within-note", `${count(minute.met)} of ${count(judged)} in the last minute`);
  say("rate", count(Number(minute.tokens_per_second.toPrecision(3))));
  const cached = Math.floor((100 * minute.cached_tokens) / minute.prompt_tokens);
  const perStep = (minute.tokens / (minute.tokens - minute.accepted_tokens || 1)).toFixed(1);
  const savings = [
    minute.prompt_tokens && `${cached}% of prompt tokens were cached`,
    minute.accepted_tokens && `${perStep} tokens a step`,
  ];
  say("rate-note", savings.filter(Boolean).join("; ") || "over the last minute");
  for (const name of ["ttft", "itl"]) {
    const percentiles = minute[`${name}_s`];
    const limit = `limit ${duration(limits[`${name}_s`])}`;
    say(name, percentiles ? duration(percentiles.p50) : "–");
    say(`${name}-note`, percentiles ? `p99 ${duration(percentiles.p99)}, ${limit}` : limit);
  }
}

function showState(kind, text) {
  byId("state").className = kind;
  say("state", text);
}

function askForKey(problem) {
  forgetKey();
  main.hidden = true;
  byId("unlock").hidden = false;
  showState("", "Locked");
  say("key-problem", problem);
  byId("key").select();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return askForKey("A key is printable ASCII.");
  setKey(key);
  byId("unlock").hidden = true;
  watch();
});

startChat();
if ("needsKey" in document.body.dataset && !hasKey()) askForKey("");
else watch();
