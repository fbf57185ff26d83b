// The queues, the free GPUs by node, and the latest evictions.

import { age, ask, badge, byId, count, html, plural, quiet, section, show, STILL_LISTING, table } from "./dom.js";

const MOST_SQUARES = 16;

// The CSP allows no style attribute, so lengths are those of <progress> and indents are text.
function queueRow({ name, depth, figures: { used, share, limit }, cells }) {
  const most = share ?? limit;
  const borrows = share != null && used > share;
  const bar = html("progress", {
    value: used,
    max: most || 1,
    class: borrows ? "over" : "",
    "aria-label": `${name}: use against its ${share == null ? "limit" : "share"}`,
  });
  const label = html("span", { class: "queue" }, "\u2003".repeat(depth) + name);
  const state = html("span", {}, bar, borrows ? badge("borrows", "warn") : "");
  return [label, most == null ? "" : state, ...cells];
}

function showQueues({ columns, tables, sections, notes }) {
  byId("sharing").hidden = !(tables.length || sections.length);
  show(
    byId("queues"),
    ...tables.flatMap(({ kind, resource, rows }) => [
      html("h4", {}, resource),
      table([kind, "use of share", ...columns], rows.map(queueRow)),
    ]),
    ...sections.flatMap(section),
    ...notes.map((note) => quiet(note)),
  );
}

function nodeTile({ name, whole, free, closed, held_for }) {
  const state = closed ? "takes no pods" : held_for && `held for ${held_for}`;
  const text = `${name}: ${count(free)} of ${count(whole)} free${state ? `, ${state}` : ""}`;
  const squares = Math.min(whole, MOST_SQUARES);
  const used = Math.ceil(((whole - free) / whole) * squares);
  const row = Array.from({ length: squares }, (_, i) => html("i", { class: i < used ? "" : "free" }));
  return html(
    "li",
    { class: closed ? "closed" : held_for ? "held" : "", title: text, "aria-label": text },
    html("span", { class: "name" }, name),
    html("span", { class: "squares" }, ...row),
  );
}

function showMaps(maps) {
  byId("gpus").hidden = !maps.length;
  show(
    byId("maps"),
    ...maps.flatMap(({ resource, whole, free, empty_nodes, nodes, left_out }) => [
      html(
        "p",
        {},
        html("strong", {}, resource),
        `: ${count(free)} of ${count(whole)} free, with ${plural(empty_nodes, "whole node")}.`,
        left_out ? ` Not shown: ${plural(left_out, "fuller node")}.` : "",
      ),
      html("ul", { class: "map" }, ...nodes.map(nodeTile)),
    ]),
  );
}

function showEvictions({ evictions, now }) {
  byId("evicted").hidden = !evictions.length;
  const items = evictions.map(({ at, pod, node, cause, why }) =>
    html(
      "li",
      {},
      badge(cause, "warn"),
      " ",
      html("a", { href: `#${new URLSearchParams({ pod })}`, "data-key": `${pod} ${at}` }, pod),
      quiet(` on ${node}, ${age(now - at)} ago`, "span"),
      quiet(why),
    ),
  );
  show(byId("evictions"), ...items);
}

export async function refreshSharing() {
  let answer;
  try {
    answer = await ask("queues");
  } catch (error) {
    if (error.status === STILL_LISTING) return; // the list of pods says so
    throw error;
  }
  showQueues(answer);
  showMaps(answer.maps);
  showEvictions(answer);
}
