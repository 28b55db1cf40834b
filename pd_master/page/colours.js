// Each node has one colour on the whole page. A new node does not reuse the colour of one that has just left.

const HUES = [65, 255, 155, 335, 200, 295, 110, 25];
const hues = new Map();

export function colourOf(nodeId) {
  if (!hues.has(nodeId)) hues.set(nodeId, HUES[hues.size % HUES.length]);
  return `oklch(var(--node-lightness) 0.15 ${hues.get(nodeId)})`;
}
