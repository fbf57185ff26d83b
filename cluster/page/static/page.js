// Polls the replica that served this page, and shows what it says.

import { byId, count, html, show, table } from "./dom.js";
import { LONGEST_SPAN, plot } from "./plot.js";
import { tell } from "./story.js";

const QUEUES = ["active", "backoff", "unschedulable"];
const RATE_SAMPLES = 3;
const POD_TONES = { Unschedulable: "bad", SchedulerError: "bad", Preempting: "warn", Waiting: "warn" };

const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);
const quiet = (text, tag = "p") => html(tag, { class: "quiet" }, text);
const podInAddress = () => new URLSearchParams(location.hash.slice(1)).get("pod");

let samples = [];
let selected = podInAddress();

async function ask(path, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    signal: AbortSignal.timeout(10_000),
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function report(problem) {
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem;
}

function record(status) {
  const last = samples.at(-1);
  if (last?.at === status.sampled_at) return last;
  if (last?.at > status.sampled_at) samples = []; // another replica now answers at this address
  const sample = { at: status.sampled_at, leader: status.leader };
  if (status.leader || !status.redis_error) Object.assign(sample, status.queues);
  if (status.leader) {
    // Each leader has a total of its own. It reports about once a second, out of step with our
    // polling, so a rate over one poll would jump between nothing and double.
    sample.binds = status.binds;
    const same = (old) => old.leader === sample.leader && old.binds <= sample.binds;
    const base = samples.slice(-RATE_SAMPLES).find(same);
    if (base) sample.rate = (sample.binds - base.binds) / (sample.at - base.at);
  }
  samples = [...samples.filter((old) => old.at >= sample.at - LONGEST_SPAN), sample];
  return sample;
}

function showReplicas(replicas) {
  const rows = replicas.map((replica) => [
    replica.id,
    badge(replica.role, replica.role === "leader" ? "good" : ""),
    replica.reason || (replica.ready ? "ready" : "syncing"),
    replica.version,
  ]);
  const columns = ["Replica", "Role", "State", "Version"];
  show(byId("replicas"), rows.length ? table(columns, rows) : quiet("None known."));
}

function showWorkers(workers) {
  const total = workers.reduce((sum, worker) => sum + worker.shards, 0);
  const rows = workers.map((worker) => [
    worker.id,
    worker.usable
      ? badge(...(worker.synced === worker.shards ? ["synced", "good"] : ["syncing", "warn"]))
      : html("span", {}, badge("not used", "bad"), ` ${worker.reason}`),
    html("span", {}, html("meter", { value: worker.shards, max: total || 1 }), `${worker.shards}`),
    worker.version,
  ]);
  const none = quiet("None known. A leader without workers evaluates every shard itself.");
  const columns = ["Worker", "State", "Shards", "Version"];
  show(byId("workers"), rows.length ? table(columns, rows) : none);
}

function showAlerts({ stall, warnings }) {
  const alerts = (warnings ?? []).map((warning) => html("p", { class: "alert warn" }, warning));
  if (stall) {
    const time = stall.seconds < 120 ? `${count(stall.seconds)} s` : age(stall.seconds);
    const lasted = stall.seconds == null ? "" : ` for ${time}`;
    const lead = html("strong", {}, `Scheduling has stalled${lasted}: `);
    alerts.unshift(html("p", { class: "alert" }, lead, stall.cause));
  }
  byId("alerts").hidden = !alerts.length;
  show(byId("alerts"), ...alerts);
}

async function refreshStatus() {
  let status;
  try {
    status = await ask("status");
  } catch (error) {
    document.body.classList.add("stale");
    report(`This replica does not answer, so the page is out of date (${error.message})`);
    return;
  }
  document.body.classList.remove("stale");
  if (status.redis_error) {
    const rest = status.leader ? "so only the leader is listed" : "and no leader is known";
    report(`Redis is unreachable, ${rest}: ${status.redis_error}`);
  } else report(status.leader ? "" : "There is no leader: nothing is being scheduled.");
  showAlerts(status);

  byId("headline").textContent = status.leader
    ? `${status.leader} leads${status.without_redis ? " without Redis" : ""}, epoch ${status.epoch}`
    : "No leader known";
  byId("jaeger").hidden = !status.jaeger_url;
  if (status.jaeger_url) byId("jaeger").href = status.jaeger_url;
  byId("stories").hidden = !status.jaeger_url;

  const sample = record(status);
  for (const name of [...QUEUES, "rate", "binds"]) byId(name).textContent = count(sample[name]);
  plot(byId("queue-plot"), samples, QUEUES);
  plot(byId("bind-plot"), samples, ["rate"]);
  showReplicas(status.replicas ?? []);
  showWorkers(status.workers ?? []);
}

function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([length]) => seconds >= length) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit}` : "< 1 min";
}

// One row stands for all the pods of a workload that share a cause, and explains the oldest.
function workloadRow({ namespace, workload, count: pods, pod, age: seconds }) {
  const name = workload ? `${namespace}/${workload}` : pod;
  const others = workload ? `${count(pods)} pod${pods === 1 ? "" : "s"}` : `+ ${count(pods - 1)} like it`;
  return html(
    "li",
    {},
    html(
      "button",
      { value: pod, "aria-pressed": pod === selected, title: name },
      html("span", { class: "name" }, name),
      quiet(workload || pods > 1 ? `${others} · ${age(seconds)}` : age(seconds), "span"),
    ),
  );
}

function causeRows({ state, cause, count: pods, workloads }) {
  const label = badge(`${count(pods)} ${state}`, POD_TONES[state]);
  const rows = [html("li", { class: "cause" }, label, ` ${cause}`), ...workloads.map(workloadRow)];
  const rest = pods - workloads.reduce((sum, workload) => sum + workload.count, 0);
  return rest ? [...rows, html("li", { class: "quiet more" }, `and ${count(rest)} more`)] : rows;
}

async function refreshPods() {
  const search = byId("search").value.trim();
  const { total, matching, causes } = await ask("pending", { search });
  if (search !== byId("search").value.trim()) return;
  byId("pending-count").textContent = count(total);
  const items = causes.flatMap(causeRows);
  const rest = matching - causes.reduce((sum, cause) => sum + cause.count, 0);
  if (rest) items.push(quiet(`and ${count(rest)} with other causes`, "li"));
  if (!matching) items.push(quiet(total ? "No pod matches." : "No pod is waiting.", "li"));
  show(byId("pods"), ...items);
  if (!selected) show(byId("explanation"), quiet(total ? "Choose a pod to see why it waits." : ""));
}

function section({ title, lines, columns, rows }) {
  return [
    ...(title ? [html("h4", {}, title)] : []),
    ...lines.map((line) => html("p", {}, line)),
    ...(rows.length ? [table(columns, rows)] : []),
  ];
}

async function refreshExplanation() {
  const pod = selected;
  if (!pod) return;
  let body;
  try {
    const { sections } = await ask("explain", { pod });
    body = sections.flatMap(section);
  } catch (error) {
    body = [quiet(error.message)];
  }
  if (pod !== selected) return;
  show(byId("explanation"), html("div", { class: "title" }, html("h3", {}, pod)), ...body);
}

// The next request waits for the last answer, and a hidden tab asks nothing.
async function every(seconds, refresh) {
  for (;;) {
    if (!document.hidden) await refresh().catch(console.warn);
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

function followAddress() {
  selected = podInAddress();
  for (const button of byId("pods").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === selected);
  }
  refreshExplanation();
  tell(selected);
}

addEventListener("hashchange", followAddress);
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
every(1, refreshStatus);
every(2, refreshPods);
every(5, refreshExplanation);
