// Builds the page from elements and text nodes only, so nothing that a client or the model wrote becomes markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const { style, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  for (const [name, value] of Object.entries(style ?? {})) made.style.setProperty(name, value);
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Makes the parent's children like these by changing them in place, so that the focus, a selection, a tooltip or a
// click that is under way outlasts a refresh. Children are matched by their id, or else by their position.
export function update(parent, children) {
  const keyOf = (child, index) => child.id || `${index} ${child.nodeName}`;
  const old = new Map([...parent.childNodes].map((child, index) => [keyOf(child, index), child]));
  const kept = children.map((child, index) => imitate(old.get(keyOf(child, index)) ?? child, child));
  for (const child of old.values()) if (!kept.includes(child)) child.remove();
  kept.forEach((child, index) => {
    if (parent.childNodes[index] !== child) parent.insertBefore(child, parent.childNodes[index] ?? null);
  });
}

function imitate(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return Object.assign(node, { data: model.data });
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (name === "style") node.style.cssText = value; // the page's security policy forbids the attribute
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, [...model.childNodes]);
  return node;
}

export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const legendEntry = (name, colour) => element("li", { style: { "--colour": colour } }, name);

export const count = (number) => number.toLocaleString("en");

export function duration(seconds) {
  const rounded = Number(seconds.toPrecision(seconds < 100 ? 2 : 3));
  return rounded < 1 ? `${Number((rounded * 1000).toPrecision(2))}\u00a0ms` : `${rounded}\u00a0s`;
}
