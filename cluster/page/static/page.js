// Polls the replica that served this page, and shows what it says.

import { age, ask, badge, byId, count, html, quiet, show, table } from "./dom.js";
import { LONGEST_SPAN, plot } from "./plot.js";
import { bringIntoView, refreshExplanation, refreshPods } from "./pods.js";
import { refreshSharing } from "./queues.js";

const QUEUES = ["active", "backoff", "unschedulable"];
const RATE_SAMPLES = 3;

let samples = [];
const failures = new Map(); // by the refresh that failed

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
  const status = await ask("status");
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

async function attempt(refresh) {
  try {
    await refresh();
    failures.delete(refresh);
  } catch (error) {
    failures.set(refresh, error.message);
  }
  const [why] = failures.values();
  document.body.classList.toggle("stale", Boolean(why));
  byId("outdated").hidden = !why;
  const notice = why ? `This replica does not answer, so the page is out of date (${why})` : "";
  if (byId("outdated").textContent !== notice) byId("outdated").textContent = notice;
}

// The next request waits for the last answer, and a hidden tab asks nothing more.
async function every(seconds, refresh) {
  await attempt(refresh);
  (async () => {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
      if (!document.hidden) await attempt(refresh);
    }
  })();
}

// Only once every part has its height can the page scroll to one of them.
await Promise.all([
  every(1, refreshStatus),
  every(2, refreshPods),
  every(3, refreshSharing),
  every(5, refreshExplanation),
]);
bringIntoView();
