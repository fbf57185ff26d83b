// What Jaeger knows of a pod or a workload. It is asked once, and again when the form is sent.

import { byId, html, show, table } from "./dom.js";

let latest;

function line(text, links) {
  if (!links.includes(text)) return html("p", {}, text);
  const link = html("a", { href: text, target: "_blank", rel: "noreferrer" }, "Trace in Jaeger");
  return html("p", {}, link);
}

async function ask(name) {
  const response = await fetch(`api/story?${new URLSearchParams({ of: name })}`, {
    signal: AbortSignal.timeout(30_000),
  });
  if (!response.ok) throw new Error(await response.text());
  const { sections, trace_urls } = await response.json();
  return sections.flatMap(({ title, lines, columns, rows }) => [
    ...(title ? [html("h4", {}, title)] : []),
    ...lines.map((text) => line(text, trace_urls)),
    ...(rows.length ? [table(columns, rows)] : []),
  ]);
}

export async function tell(name) {
  if (!name) return;
  const asked = (latest = {});
  byId("story-of").value = name;
  show(byId("story"), html("p", { class: "quiet" }, "Asking Jaeger…"));
  const body = await ask(name).catch((error) => [html("p", { class: "quiet" }, error.message)]);
  if (asked === latest) show(byId("story"), html("h3", {}, name), ...body);
}

byId("story-form").addEventListener("submit", (event) => {
  event.preventDefault();
  tell(byId("story-of").value.trim());
});
