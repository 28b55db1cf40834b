import { colourOf } from "./colours.js";
import { byId, count, element, say, update } from "./dom.js";

const ROLES = ["prefill", "decode", "unified"];

export const isUnreachable = (node) => node.kv_reachable === false;

export function showNodes({ nodes, lost, models }, stale) {
  const sorted = nodes.toSorted((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role));
  const cards = [...sorted.map((node) => memberCard(node, stale, models.length > 1)), ...lost.map(lostCard)];
  update(byId("nodes"), cards.length ? cards : [element("li", { className: "empty" }, "The cluster has no node.")]);
  const queued = models.reduce((sum, model) => sum + model.queued, 0);
  say("queued", stale ? "" : `${count(queued)} in the queue`);
}

function memberCard(node, stale, namesModel) {
  const { total, held, cached } = node.pages;
  const part = (className, pages) => element("i", { className, hidden: !pages, style: { width: `${100 * pages / total}%` } });
  const load = `${count(node.running - node.waiting)} running, ${count(node.waiting)} waiting`;
  const engine = node.kv_address ? "" : `, with ${node.backend}`;
  return card(
    node,
    "node",
    element("small", {}, `${node.draining ? "draining " : ""}${node.role} on ${node.host}${engine}`),
    ...(namesModel ? [element("small", {}, node.model)] : []),
    element("span", {}, stale ? "Load unknown" : load),
    element("div", { className: "bar", ariaHidden: "true" }, part("held", held), part("cached", cached)),
    element("small", {}, `${count(held)} of ${count(total)} pages held, ${count(cached)} cached`),
    ...(isUnreachable(node) ? [element("small", { className: "problem" }, `Its KV port does not answer at ${node.kv_address}.`)] : []),
  );
}

function lostCard(node) {
  const silence = node.silent_s < 60 ? `${Math.round(node.silent_s)}\u00a0s` : `${Math.floor(node.silent_s / 60)}\u00a0min`;
  return card(
    node,
    "node lost",
    element("small", {}, `${node.role} on ${node.host}`),
    element("span", { className: "problem" }, `Gone, last seen ${silence} ago`),
  );
}

const card = ({ id }, className, ...lines) =>
  element("li", { className, id: `node-${id}`, style: { "--colour": colourOf(id) } }, element("b", {}, id), ...lines);
