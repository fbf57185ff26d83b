// The pending pods, and the explanation of the one that the address names.

import { age, ask, badge, byId, count, html, plural, quiet, section, show, STILL_LISTING } from "./dom.js";
import { tell } from "./story.js";

const TONES = { Unschedulable: "bad", SchedulerError: "bad", Preempting: "warn", Waiting: "warn" };

const podInAddress = () => new URLSearchParams(location.hash.slice(1)).get("pod");

let selected = podInAddress();
let itsWorkload = "";
let causesShown = [];
let rest = [];

// One row stands for all the pods of a workload that share a cause, and explains the oldest.
function workloadRow({ namespace, workload, count: pods, pod, age: seconds }, chosen) {
  const name = workload ? `${namespace}/${workload}` : pod;
  const others = workload ? plural(pods, "pod") : `+ ${count(pods - 1)} like it`;
  return html(
    "li",
    {},
    html(
      "button",
      { value: pod, "aria-pressed": pod === chosen, "data-key": name },
      html("span", { class: "name" }, name),
      quiet(workload || pods > 1 ? `${others} · ${age(seconds)}` : age(seconds), "span"),
    ),
  );
}

function causeRows({ state, cause, count: pods, workloads }, chosen) {
  const label = badge(`${count(pods)} ${state}`, TONES[state]);
  const rows = workloads.map((workload) => workloadRow(workload, chosen));
  const more = pods - workloads.reduce((sum, workload) => sum + workload.count, 0);
  if (more) rows.push(html("li", { class: "quiet more" }, `and ${count(more)} more`));
  return [html("li", { class: "cause" }, label, ` ${cause}`), ...rows];
}

function showList() {
  const rows = causesShown.flatMap((cause) => cause.workloads);
  const chosen =
    rows.find((row) => row.pod === selected) ??
    rows.find((row) => row.workload && `${row.namespace}/${row.workload}` === itsWorkload);
  const items = causesShown.flatMap((cause) => causeRows(cause, chosen?.pod));
  show(byId("pods"), ...items, ...rest.map((text) => quiet(text, "li")));
}

export async function refreshPods() {
  const search = byId("search").value.trim();
  let answer;
  try {
    answer = await ask("pending", { search });
  } catch (error) {
    if (error.status !== STILL_LISTING) throw error;
    [causesShown, rest] = [[], [error.message]];
    byId("pending-count").textContent = "";
    return showList();
  }
  if (search !== byId("search").value.trim()) return;
  const { total, matching, causes } = answer;
  const more = matching - causes.reduce((sum, cause) => sum + cause.count, 0);
  [causesShown, rest] = [causes, more ? [`and ${count(more)} with other causes`] : []];
  if (!matching) rest.push(total ? "No pod matches." : "No pod is waiting for this scheduler.");
  byId("pending-count").textContent = count(total);
  showList();
  if (!selected) show(byId("explanation"), quiet(total ? "Choose a pod to see why it waits." : ""));
}

export async function refreshExplanation() {
  const pod = selected;
  if (!pod) return;
  const answer = await ask("explain", { pod }).catch((error) => ({ error }));
  if (pod !== selected) return;
  const body = answer.error ? [quiet(answer.error.message)] : answer.sections.flatMap(section);
  itsWorkload = `${pod.split("/")[0]}/${answer.workload}`;
  show(byId("explanation"), html("h3", {}, pod), ...body);
  showList();
}

export function bringIntoView() {
  if (!selected) return;
  const [list, row] = [byId("pods"), byId("pods").querySelector('[aria-pressed="true"]')];
  if (row) list.scrollTop = row.offsetTop - list.clientHeight / 2;
  byId("pending").scrollIntoView();
  const { top } = byId("explanation").getBoundingClientRect();
  if (top > innerHeight - 100) byId("explanation").scrollIntoView();
}

async function followAddress() {
  [selected, itsWorkload] = [podInAddress(), ""];
  showList();
  tell(selected);
  await refreshExplanation();
}

addEventListener("hashchange", () => followAddress().then(bringIntoView));
byId("pods").addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  history.replaceState(null, "", `#${new URLSearchParams({ pod: button.value })}`);
  followAddress();
});

let typing;
byId("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => refreshPods().catch(console.warn), 200);
});

tell(selected);
