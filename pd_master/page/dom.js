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

// Leaves what has not changed, so that a selection or a tooltip outlasts a refresh.
export function update(parent, children) {
  const old = [...parent.children];
  const kept = children.map((child) => {
    const index = old.findIndex((other) => other.isEqualNode(child));
    return index < 0 ? child : old.splice(index, 1)[0];
  });
  for (const child of old) child.remove();
  kept.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index]));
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
