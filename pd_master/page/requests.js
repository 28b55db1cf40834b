import { byId, count, duration, element, legendEntry, update } from "./dom.js";

const STAGES = ["queue", "prefill", "transfer", "decode", "failover"];

byId("stages").append(...STAGES.map((stage) => legendEntry(stage, `var(--${stage})`)));

export function showRequests(requests) {
  const longest = Math.max(...requests.map((request) => request.total_s));
  const nothing = element("li", { className: "empty" }, "No request has come yet.");
  update(byId("requests"), requests.length ? requests.map((request) => row(request, longest)) : [nothing]);
}

function row(request, longest) {
  const describe = ({ stage, node, seconds }) => `${stage}${node ? ` on ${node}` : ""}: ${duration(seconds)}`;
  const segments = request.timeline.map((span) =>
    element("i", { className: span.stage, title: describe(span), style: { flex: `${span.seconds / request.total_s}` } }),
  );
  const timeline = element("div", {
    className: "timeline",
    role: "img",
    ariaLabel: request.timeline.map(describe).join(", "),
    style: { width: `${100 * request.total_s / longest}%` },
  }, ...segments);
  const tokens = request.prompt_tokens === null ? "" : `${count(request.prompt_tokens)} → ${count(request.completion_tokens)}`;
  const [kind, verdict] = verdictOn(request);
  return element(
    "li",
    { className: "request" },
    element("code", { title: `${request.id} to ${request.route}` }, request.id),
    element("small", { title: "Tokens of the prompt and of the answer" }, tokens),
    element("div", { className: "track" }, timeline),
    element("small", {}, duration(request.total_s)),
    element("small", { className: `verdict ${kind}`, title: request.error ?? request.outcome }, verdict),
  );
}

function verdictOn({ outcome, within_limits }) {
  if (outcome === "error" || outcome === "rejected") return ["bad", outcome];
  if (within_limits === null) return ["", outcome === "disconnected" ? "client left" : outcome];
  return within_limits ? ["good", "in time"] : ["late", "late"];
}
