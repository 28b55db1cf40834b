// The header stays on screen, and is green only while nothing is amiss.

import { byId, say } from "./dom.js";
import { isUnreachable } from "./nodes.js";

export function showState(kind, text, trouble = "") {
  byId("state").className = kind;
  say("state", text);
  say("trouble", trouble);
}

// `refusal` says why the master is refusing requests, if it is.
export function showHealth({ nodes, lost }, refusal) {
  const serving = nodes.filter((node) => !node.draining);
  const has = (role) => serving.some((node) => node.role === role || node.role === "unified");
  const unreachable = nodes.filter(isUnreachable);
  const faults = [
    lost.length && `${lost.length} gone`,
    unreachable.length && `${unreachable.length} unreachable`,
    ...["prefill", "decode"].map((role) => serving.length && !has(role) && `no ${role} node`),
  ].filter(Boolean);
  const size = `${serving.length || "No"} ${serving.length > 1 ? "nodes" : "node"}`;
  showState(refusal ? "bad" : faults.length ? "late" : "good", [size, ...faults].join(", "), refusal);
}
