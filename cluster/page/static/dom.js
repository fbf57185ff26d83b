// Everything on the page is built here. Strings become text nodes and never markup.

export const byId = (id) => document.getElementById(id);
export const count = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function table(columns, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html(
    "table",
    {},
    html("thead", {}, row("th", columns)),
    html("tbody", {}, ...rows.map((cells) => row("td", cells))),
  );
}

// Leaves equal children alone, so that a refresh keeps the reader's focus and selection.
export function show(parent, ...children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}
