// Everything on the page is built here. Strings become text nodes and never markup.

export const byId = (id) => document.getElementById(id);
export const count = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([length]) => seconds >= length) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit}` : "< 1 min";
}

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
  // On a phone each cell is shown after its label, and one that says nothing is left out.
  const cell = (content, index) => {
    const attributes = ["", "-"].includes(content) ? { class: "blank" } : {};
    return html("td", { "data-label": columns[index] ?? "", ...attributes }, content);
  };
  const head = html("thead", {}, html("tr", {}, ...columns.map((name) => html("th", {}, name))));
  const body = html("tbody", {}, ...rows.map((cells) => html("tr", {}, ...cells.map(cell))));
  return html("div", { class: "wide" }, html("table", {}, head, body));
}

export const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);
export const quiet = (text, tag = "p") => html(tag, { class: "quiet" }, text);

export function section({ title, lines, columns, rows }) {
  return [
    ...(title ? [html("h4", {}, title)] : []),
    ...lines.map((line) => html("p", {}, line)),
    ...(rows.length ? [table(columns, rows)] : []),
  ];
}

// Changes only what differs, so that a refresh keeps the reader's selection and scrolling.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element)) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  updateChildren(old, [...fresh.childNodes]);
}

function updateChildren(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (old) update(old, child);
    else parent.append(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// Focus follows `data-key` when rows change places, and goes to the parent if its row has gone.
export function show(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  updateChildren(parent, children);
  if (key && document.activeElement.dataset.key !== key) {
    const heir = parent.querySelector(`[data-key="${CSS.escape(key)}"]`) ?? parent;
    heir.focus({ preventScroll: true });
  }
}

export const STILL_LISTING = 503;

export async function ask(path, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    signal: AbortSignal.timeout(10_000),
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}
