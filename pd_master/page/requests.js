import { byId, count, duration, element, legendEntry, update } from "./dom.js";

const STAGES = ["queue", "prefill", "transfer", "decode", "failover"];
const STATES = { queued: "queued", running: "running", failover: "failing over", paused: "paused" };

let shown = [];

byId("stages").append(...STAGES.map((stage) => legendEntry(stage, `var(--${stage})`)));

// A request that the master no longer lists stays on the page while the user has it open or focused.
export function showRequests(requests, stale) {
  const listed = new Set(requests.map(rowId));
  const forgotten = shown.filter((request) => !listed.has(rowId(request)) && isBeingRead(request));
  shown = [...requests, ...forgotten].sort((a, b) => b.number - a.number);
  const longest = Math.max(...shown.map((request) => request.total_s));
  const rows = shown.map((request) => row(request, longest, stale || forgotten.includes(request)));
  update(byId("requests"), rows.length ? rows : [element("li", { className: "empty" }, "No request has come yet.")]);
}

// A row's id needs both parts: a client may repeat a request id, and a restarted master repeats the numbers.
const rowId = (request) => `request-${request.number}-${request.id}`;
const detailsOf = (request) => byId(rowId(request))?.firstChild;
const isBeingRead = (request) => detailsOf(request).open || detailsOf(request).contains(document.activeElement);
const describe = ({ stage, node, seconds }) => `${stage}${node ? ` on ${node}` : ""}: ${duration(seconds)}`;

function row(request, longest, stale) {
  const tokens = request.prompt_tokens === null ? "" : `${count(request.prompt_tokens)} → ${count(request.completion_tokens)}`;
  const [kind, verdict] = verdictOn(request, stale);
  const summary = element(
    "summary",
    {},
    element("code", {}, request.id),
    element("small", { title: "Tokens of the prompt and of the answer" }, tokens),
    element("div", { className: "track" }, timeline(request, longest)),
    element("small", {}, duration(request.total_s)),
    element("small", { className: `verdict ${kind}` }, verdict),
  );
  const details = element("details", { open: detailsOf(request)?.open }, summary, facts(request));
  return element("li", { className: "request", id: rowId(request) }, details);
}

function timeline({ timeline: spans, total_s: total }, longest) {
  const segments = spans.map((span) =>
    element("i", { className: span.stage, title: describe(span), style: { flex: `${span.seconds / total}` } }),
  );
  const style = { width: `${(100 * total) / longest}%` };
  return element("div", { className: "timeline", role: "img", ariaLabel: spans.map(describe).join(", "), style }, ...segments);
}

function facts(request) {
  const { prompt_tokens: prompt, completion_tokens: answer, ttft_s: ttft } = request;
  const sentences = [
    `${request.id} to ${request.route}.`,
    prompt !== null && `Tokens: ${count(prompt)} in the prompt, ${count(answer)} in the answer.`,
    ttft !== null && `First token after ${duration(ttft)}.`,
    request.outcome !== "running" && `Outcome: ${request.error ?? request.outcome}.`,
  ];
  const spans = request.timeline.map((span) => legendEntry(describe(span), `var(--${span.stage})`));
  return element(
    "div",
    { className: "facts" },
    element("small", {}, sentences.filter(Boolean).join(" ")),
    element("ol", { className: "legend" }, ...spans),
  );
}

function verdictOn({ outcome, state, within_limits }, stale) {
  if (outcome === "running") return ["", stale ? "unknown" : STATES[state]];
  if (outcome === "error" || outcome === "rejected") return ["bad", outcome];
  if (within_limits === null) return ["", outcome === "disconnected" ? "client left" : outcome];
  return within_limits ? ["good", "in time"] : ["late", "late"];
}
