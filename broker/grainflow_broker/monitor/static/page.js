// Asks the broker for its state each second, and shows it. Names come from users, so they only ever become text nodes.

import { colourOf, drawShares, drawTimeline } from "./charts.js";
import { count, duration, gibibytes, percent, rate } from "./figures.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const KEPT_S = 600;
const OVERLAP_S = 0.1; // the latest spell may since have grown
const MOST_IN_KEY = 12;
const TONES = { busy: "good", running: "good", waiting: "warn", draining: "warn", restarting: "warn", cancelled: "warn", failed: "bad", "set aside": "bad" };

let state = null;
let timelines = new Map();
let windowSeconds = 30;
let chosenJob = "";
let isPaused = false;
let heardAt = Date.now();
let wake = () => {};

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(name) {
  const made = element("i", {});
  made.style.background = colourOf(name);
  return made;
}

const named = (name) => [swatch(name), element("bdi", { title: name }, name)];
const titled = (text) => element("bdi", { title: text }, text);
const toned = (text, tone) => element("span", { className: tone ?? "" }, text);

function bar(fraction, colour, text) {
  const made = element("span", { className: "bar" });
  made.style.background = `linear-gradient(to right, ${colour} ${100 * fraction}%, var(--line) 0)`;
  return [made, text];
}

// A column is its heading, its class, and its cell.
const WORKER_COLUMNS = [
  ["worker", "", (w) => named(w.name)],
  ["host", "", (w) => titled(w.host)],
  ["device", "", (w) => titled(w.device)],
  ["state", "", (w) => toned(w.state, TONES[w.state])],
  ["share", "number", (w) => percent(w.share)],
  ["grains/s", "number", (w) => rate(w.grains_per_second)],
  ["busy", "number", (w) => percent(w.busy_fraction)],
  ["busy time", "number", (w) => duration(w.busy_seconds)],
];
const GPU_COLUMNS = [
  ["util", "number", (w) => (w.utilization === null ? "" : `${w.utilization}%`)],
  ["memory", "number", (w) => (w.memory_used === null ? "" : `${gibibytes(w.memory_used)}/${gibibytes(w.memory_total)} GiB`)],
  ["temp", "number", (w) => (w.temperature === null ? "" : `${w.temperature} °C`)],
  ["power", "number", (w) => (w.power === null ? "" : `${count(w.power)}${w.power_limit ? `/${count(w.power_limit)}` : ""} W`)],
  ["throttling", "", (w) => (w.throttling?.length ? toned(w.throttling.join(", "), "bad") : w.throttling ? "no" : "")],
];
const JOB_COLUMNS = [
  ["job", "", (job) => element("button", { value: job.id, ariaPressed: String(job.id === chosenJob) }, titled(job.name))],
  ["id", "id", (job) => job.id.slice(0, 8)],
  ["state", "", (job) => toned(job.state, TONES[job.state])],
  ["round", "number", (job) => count(job.round)],
  ["progress", "", progress],
  ["errors", "number", (job) => (job.failed ? toned(count(job.failed), "bad") : "")],
  ["left", "number", (job) => duration(job.seconds_left)],
  ["total", "number", (job) => duration(job.seconds)],
  ["ended", "number", (job) => (job.ended_seconds_ago === null ? "" : `${duration(job.ended_seconds_ago)} ago`)],
];
// Each of these is shown only if some record has the field that it is named for.
const EXTRA_COLUMNS = [
  ["report", "", (record) => titled(record.report)],
  ["kept", "", (record) => titled(record.kept.map((value) => value.name).join(", "))],
  ["note", "", (record) => titled(record.note)],
];

function progress(job) {
  const text = `${count(job.done)}/${job.total === null ? "?" : count(job.total)}`;
  return bar(job.total ? job.done / job.total : 0, job.ended_seconds_ago === null ? "var(--accent)" : "var(--faint)", text);
}

// Only what has changed is replaced, so that a selection, the focus and a click under way all survive an update.
function fill(parent, children) {
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (child.tagName === "TR") {
      old.className = child.className;
      fill(old, [...child.children]);
    } else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

function showTable(id, columns, records) {
  const extra = EXTRA_COLUMNS.filter(([heading]) => records.some((record) => record[heading]?.length));
  const table = byId(id), shown = [...columns, ...extra];
  table.hidden = !records.length;
  byId(`no-${id}`).hidden = !table.hidden;
  fill(table.tHead, [element("tr", {}, ...shown.map(([heading, className]) => element("th", { className }, heading)))]);
  const row = (record) => {
    const cells = shown.map(([, className, cell]) => element("td", { className }, ...[cell(record)].flat()));
    return element("tr", { className: record.ended_seconds_ago == null ? "" : "ended" }, ...cells);
  };
  fill(table.tBodies[0], records.map(row));
}

function showTimeline() {
  const box = byId("rows"), { workers, now } = state;
  byId("no-timeline").hidden = workers.length > 0;
  byId("axis").hidden = !workers.length;
  byId("timeline").classList.toggle("crowded", workers.length > 16);
  while (box.children.length > workers.length) box.lastChild.remove();
  while (box.children.length < workers.length) {
    box.append(element("div", { className: "row" }, element("div", { className: "name" }), element("canvas", {}), element("div", {})));
  }
  // Names first, since they decide how wide the canvases are.
  workers.forEach((worker, at) => fill(box.children[at].firstChild, named(worker.name)));
  const idle = workers.map((_, at) => {
    const timeline = timelines.get(state.timelines[at].id);
    return drawTimeline(box.children[at].children[1], timeline, now - windowSeconds, now);
  });
  idle.forEach((fraction, at) => {
    const figure = box.children[at].lastChild;
    figure.className = `number ${fraction >= 0.2 ? "warn" : "key"}`;
    figure.textContent = `${percent(Math.max(fraction, 0))} idle`;
  });
  const ago = (seconds) => (!seconds ? "now" : windowSeconds > 120 ? `−${seconds / 60} min` : `−${seconds} s`);
  const ticks = [5, 4, 3, 2, 1, 0].map((fifths) => element("span", {}, ago((windowSeconds * fifths) / 5)));
  fill(byId("axis"), ticks);
}

function showShares() {
  const { shares } = state, rounds = shares?.rounds ?? [];
  const names = [...new Set(rounds.flatMap((round) => Object.keys(round.grains)))].sort(byName);
  byId("shares-job").textContent = shares?.name ?? "";
  byId("shares").hidden = !rounds.length;
  byId("no-shares").hidden = rounds.length > 0;
  fill(byId("shares-key"), names.length > MOST_IN_KEY ? [] : names.map((name) => element("span", {}, ...named(name))));
  if (rounds.length) drawShares(byId("shares"), shares, names);
}

function byName(left, right) {
  return left < right ? -1 : 1;
}

function show() {
  if (!state) return;
  const { workers, jobs } = state, total = (field) => workers.reduce((sum, worker) => sum + worker[field], 0);
  byId("address").textContent = state.address;
  byId("worker-count").textContent = count(workers.length);
  byId("job-count").textContent = count(jobs.filter((job) => job.ended_seconds_ago === null).length);
  byId("speed").textContent = rate(total("grains_per_second"));
  byId("busy").textContent = percent(total("busy_fraction") / (workers.length || 1));
  showTimeline();
  showShares();
  showTable("workers", [...WORKER_COLUMNS, ...(workers.some((w) => w.kind === "cuda") ? GPU_COLUMNS : [])], workers);
  showTable("jobs", JOB_COLUMNS, jobs);
}

// The answer has the spells that ended after `since`. They replace ours from there on.
function remember(answer, since) {
  const earlier = answer.run === state?.run ? timelines : new Map();
  timelines = new Map();
  for (const { id, ends, busy, unreported, joined, known_from: cut } of answer.timelines) {
    const old = (cut === null && earlier.get(id)) || { ends: [], busy: [], knownFrom: cut ?? joined };
    const isKept = (_, at) => old.ends[at] <= since && old.ends[at] > answer.now - KEPT_S;
    const kept = { ends: old.ends.filter(isKept).concat(ends), busy: old.busy.filter(isKept).concat(busy) };
    timelines.set(id, { ...kept, unreported, knownFrom: old.knownFrom });
  }
  state = answer;
}

async function update() {
  const since = state ? state.now - OVERLAP_S : 0;
  const url = new URL("state", location.href);
  url.username = url.password = ""; // fetch refuses them, and the browser already knows them
  url.search = new URLSearchParams({ since, run: state?.run ?? "", job: chosenJob });
  let trouble = "";
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) {
      remember(await response.json(), since);
      heardAt = Date.now();
    } else trouble = `The broker answered ${response.status}. ${await response.text()}`;
  } catch {
    trouble = `No answer from the broker since ${new Date(heardAt).toLocaleTimeString()}. Still trying.`;
  }
  byId("trouble").textContent = trouble;
  byId("trouble").hidden = !trouble;
  document.querySelector("main").classList.toggle("stale", Boolean(trouble));
  show();
}

function pause(is) {
  isPaused = is;
  byId("pause").ariaPressed = String(is);
  byId("pause").textContent = is ? "Resume" : "Pause";
  wake();
}

byId("pause").onclick = () => pause(!isPaused);
byId("windows").onclick = ({ target }) => {
  if (!target.value) return;
  windowSeconds = Number(target.value);
  for (const button of byId("windows").children) button.ariaPressed = String(button === target);
  show();
};
byId("jobs").onclick = ({ target }) => {
  const id = target.closest("button")?.value;
  if (!id) return;
  chosenJob = id === chosenJob ? "" : id;
  pause(false);
};
document.onvisibilitychange = () => wake();
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = show;

for (;;) {
  if (!isPaused && !document.hidden) await update();
  await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
