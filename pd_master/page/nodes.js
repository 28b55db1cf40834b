import { colourOf } from "./colours.js";
import { byId, count, element, say, update } from "./dom.js";

const ROLES = ["prefill", "decode", "unified"];

export function showNodes({ nodes, queued }) {
  const sorted = nodes.toSorted((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role));
  const nobody = element("li", { className: "empty" }, "No node has joined.");
  update(byId("nodes"), nodes.length ? sorted.map(card) : [nobody]);
  say("queued", `${count(queued)} in the queue`);
}

function card(node) {
  const { total, held, cached } = node.pages;
  const part = (className, pages) => element("i", { className, hidden: !pages, style: { width: `${100 * pages / total}%` } });
  const load = `${count(node.running - node.waiting)} running, ${count(node.waiting)} waiting`;
  const engine = node.kv_address ? "" : `, with ${node.backend}`;
  return element(
    "li",
    { className: "node", style: { "--colour": colourOf(node.id) } },
    element("b", {}, node.id),
    element("small", {}, `${node.draining ? "draining " : ""}${node.role} on ${node.host}${engine}`),
    element("span", {}, load),
    element("div", { className: "bar", ariaHidden: "true" }, part("held", held), part("cached", cached)),
    element("small", {}, `${count(held)} of ${count(total)} pages held, ${count(cached)} cached`),
  );
}
