import { forgetKey, get, hasKey, setKey } from "./api.js";
import { drawChart } from "./charts.js";
import { startChat } from "./chat.js";
import { byId, count, duration, say } from "./dom.js";
import { showHealth, showState } from "./header.js";
import { noteLosses } from "./lost.js";
import { showNodes } from "./nodes.js";
import { showRequests } from "./requests.js";

const REFRESH_MS = 1000;
const STALE_AFTER_MS = 3000; // after this long without a reply, the data is shown as stale
const main = document.querySelector("main");
let latest = null; // the master's last reply, and its time

async function watch() {
  for (;;) {
    const overdue = setTimeout(() => showStale("Its reply is overdue."), STALE_AFTER_MS);
    try {
      if (!document.hidden || main.hidden) await refresh();
    } catch (error) {
      if (error.code === "invalid_api_key") return askForKey(hasKey() ? "That key was refused." : "");
      showStale(error.message);
    } finally {
      clearTimeout(overdue);
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

async function refresh() {
  const health = get("health").then(() => "", (error) => error.message);
  const [cluster, activity, refusal] = await Promise.all([get("cluster"), get("cluster/activity"), health]);
  cluster.lost = noteLosses(cluster.nodes);
  latest = { cluster, activity, time: new Date().toLocaleTimeString() };
  main.hidden = false;
  showHealth(cluster, refusal);
  showPanels(latest, false);
}

function showStale(reason) {
  showState("bad", "No answer from the master", main.hidden ? reason : `${reason} The panels are from ${latest.time}.`);
  if (!main.hidden) showPanels(latest, true);
}

function showPanels({ cluster, activity, time }, stale) {
  main.classList.toggle("stale", stale);
  say("model", cluster.model);
  showFigures(activity);
  showNodes(cluster, stale);
  showRequests(activity.requests, stale);
  showCharts(activity, stale ? time : "now");
}

// The charts reach back to the oldest token, rounded up to whole minutes.
function showCharts({ slots, slot_s: slotSeconds, limits }, endLabel) {
  const age = slots.toReversed().findLastIndex((slot) => slot.tokens) * slotSeconds;
  const shown = slots.slice(-1 - (60 * Math.max(1, Math.ceil(age / 60))) / slotSeconds);
  for (const name of ["ttft", "itl"]) {
    drawChart(byId(`${name}-chart`), shown.map((slot) => slot[`${name}_s`]), slotSeconds, limits[`${name}_s`], endLabel);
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
