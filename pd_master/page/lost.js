// A node that leaves `/cluster` without having drained is shown as lost, until another node takes its place.

const REMEMBERED_S = 300;

let members = [];
let lost = [];

export function noteLosses(nodes) {
  const now = Date.now() / 1000;
  const isIn = (list, node) => list.some((other) => other.id === node.id);
  lost.push(...members.filter((node) => !node.draining && !isIn(nodes, node)));
  for (const node of nodes.filter((node) => !isIn(members, node))) {
    const replaced = lost.find((other) => other.id === node.id) ?? lost.find((other) => other.role === node.role);
    lost = lost.filter((other) => other !== replaced);
  }
  members = nodes.map((node) => ({ ...node, seenAt: now }));
  lost = lost.filter((node) => now - node.seenAt < REMEMBERED_S);
  return lost.map((node) => ({ ...node, silent_s: now - node.seenAt }));
}
