// Reads the controls, and draws what they choose.

const DATA = JSON.parse(byId("data").textContent);
const GROUPS = new Map(DATA.groups.map((label, index) => [label, { label, index, isShown: true }]));
const TOO_FEW = `too few seeds for an interval, which needs ${DATA.minSeeds}`;
const GROUPS_SHOWN_AT_FIRST = 12;

const isShown = (row) => GROUPS.get(row.group).isShown;
const chosenTask = () => DATA.tasks[byId("task").selectedIndex];
const chosenComparison = () => DATA.comparisons[byId("comparison").selectedIndex];
const chosenCells = () => DATA.cells.filter((cell) => cell.task === chosenTask().name && isShown(cell));
const counted = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;

// Replaces a menu's options, and keeps the choice if it is still among them.
function offer(id, names, fallback = names[0]) {
  const menu = byId(id), chosen = menu.value;
  menu.replaceChildren(...names.map((name) => new Option(name, name)));
  menu.value = names.includes(chosen) ? chosen : fallback;
  menu.hidden = !names.length;
}

function intervalNote(lacking, total) {
  if (!lacking) return "";
  return lacking === total ? ` There are ${TOO_FEW}.` : ` ${lacking} of ${total} have ${TOO_FEW}.`;
}

function timeAxis(cells) {
  const seconds = Math.max(...cells.map((cell) => Object.values(cell.means)[0].wall_seconds?.x.at(-1) ?? 0));
  return seconds > 7200 ? ["hours", 3600] : seconds > 600 ? ["minutes", 60] : ["seconds", 1];
}

function drawCurves(id, metric, title, height, rescale = (y) => y) {
  const chosen = byId("axis").value;
  // An offline run takes no steps, so its curves go by its updates.
  const keyOf = (cell) => (chosen === "env_steps" && cell.means[metric]?.updates ? "updates" : chosen);
  const cells = chosenCells().filter((cell) => cell.means[metric]?.[keyOf(cell)]);
  if (!cells.length) return showNothing(id, "No run that is shown has logged this.");
  const [timeUnit, perUnit] = chosen === "env_steps" ? [null, 1] : timeAxis(cells);
  const keys = [...new Set(cells.map(keyOf))].sort();
  const xs = (values) => values.map((x) => (x === null ? null : x / perUnit));
  const ys = (values) => values.map((y) => (y === null ? null : rescale(y)));
  const bands = [], lines = [], rows = [];
  for (const cell of cells) {
    const group = GROUPS.get(cell.group), key = keyOf(cell), raw = cell.means[metric][key];
    const line = { x: xs(raw.x), value: ys(raw.value), low: ys(raw.low), high: ys(raw.high), seeds: raw.seeds };
    const seeds = cell.seeds.filter(({ columns }) => columns[key] && columns[metric]);
    const trace = ({ name, columns }) => seedTrace(group, name, xs(columns[key]), ys(columns[metric]));
    bands.push(...(byId("seeds").checked ? seeds.map(trace) : bandTraces(group, line)));
    lines.push(...meanTraces(group, line));
    rows.push(...raw.x.map((x, i) => [cell.group, cell.task, x, line.value[i], line.low[i], line.high[i], line.seeds[i]]));
  }
  const counted = keys.map((key) => (key === "updates" ? key : "environment steps")).join(" or ");
  const xaxis = axis(timeUnit ? `wall time (${timeUnit})` : counted, { rangemode: "tozero" });
  const header = ["group", "task", keys.join(" or "), title, "low", "high", "seeds"];
  const note = id === "returns" ? curveNote(cells.map((cell) => cell.means[metric][keyOf(cell)])) : "";
  showFigure(id, { traces: [...bands, ...lines], layout: { xaxis, yaxis: axis(title), height } }, { header, rows }, note);
}

function curveNote(lines) {
  const lacking = lines.filter((line) => line.low.every((low) => low === null)).length;
  const hasBands = lacking < lines.length && !byId("seeds").checked;
  const isRagged = lines.some((line) => new Set(line.seeds).size > 1);
  const parts = ["Mean over seeds", hasBands && "with its 95% interval", isRagged && "dotted where some seeds have no value"];
  return `${parts.filter(Boolean).join(", ")}.${intervalNote(lacking, lines.length)} Drag to zoom, double-click to go back.`;
}

function drawReturns() {
  const { name, human } = chosenTask();
  byId("human").parentElement.hidden = !human;
  byId("returns").querySelector("h3").textContent = `Return on ${name}`;
  if (!human || !byId("human").checked) return drawCurves("returns", "return", "return", 416);
  const [random, expert] = human;
  drawCurves("returns", "return", "human-normalised score", 416, (y) => (y - random) / (expert - random));
}

function drawMetric() {
  const logged = new Set(chosenCells().flatMap((cell) => Object.keys(cell.means)));
  const names = [...logged].filter((name) => name !== "return" && name !== "steps_per_second").sort();
  offer("metric", names, names.find((name) => name === "loss") ?? names.find((name) => name.includes("loss")) ?? names[0]);
  drawCurves("metrics", byId("metric").value, byId("metric").value, 178);
}

function drawSettings() {
  const { name, settings } = chosenTask();
  byId("settings").querySelector("h3").textContent = `Settings that differ on ${name}`;
  const labels = Object.keys(settings[0]?.values ?? {}).filter((group) => isShown({ group }));
  const differing = settings.filter(({ values }) => new Set(labels.map((label) => values[label])).size > 1);
  if (!differing.length) return showNothing("settings", "No setting differs among the runs that are shown.");
  if (differing.length > labels.length) {
    const rows = differing.map(({ setting, values }) => [setting, ...labels.map((label) => values[label])]);
    return showTable("settings", ["setting", ...labels], rows);
  }
  const rows = labels.map((label) => [label, ...differing.map(({ values }) => values[label])]);
  showTable("settings", ["group", ...differing.map(({ setting }) => setting)], rows);
}

function drawTask() {
  drawReturns();
  drawMetric();
  drawCurves("throughput", "steps_per_second", "steps a second", 178);
  drawSettings();
}

function drawIntervals(id, rows, xaxis, column, note, shapes = []) {
  const figure = intervalFigure(rows.map((row) => ({ ...row, group: GROUPS.get(row.group) })), xaxis);
  figure.layout.shapes = shapes;
  const csv = { header: ["group", column, "low", "high"], rows: rows.map((row) => [row.group, ...row.estimate]) };
  const lacking = rows.filter((row) => row.estimate[1] === null).length;
  showFigure(id, figure, csv, note + intervalNote(lacking, rows.length), false);
}

function drawImprovement() {
  const { ranking, improvements } = chosenComparison();
  const labels = ranking.filter(isShown).map((row) => row.group);
  offer("champion", labels.length > 1 ? labels : []);
  if (labels.length < 2) return showNothing("improvement", "This needs two groups.");
  const champion = byId("champion").value, own = ranking.findIndex((row) => row.group === champion);
  const reversed = ([value, low, high]) => [value, high, low].map((p) => (p === null ? null : +(1 - p).toFixed(5)));
  const rows = improvements
    .filter(([first, second]) => first === own || second === own)
    .map(([first, second, estimate]) => (first === own ? [second, estimate] : [first, reversed(estimate)]))
    .sort(([a], [b]) => a - b)
    .map(([rival, estimate]) => ({ group: ranking[rival].group, estimate }))
    .filter(isShown);
  const even = { type: "line", x0: 0.5, x1: 0.5, y0: 0, y1: 1, yref: "paper", line: { width: 1, dash: "dash", color: "#626b7d" } };
  const xaxis = axis("", { range: [-0.02, 1.02], title: { text: wrapped(`P(${champion} is better)`), standoff: 8, font: FONT } });
  const note = "The chance that a run of the chosen group beats a run of each other group.";
  drawIntervals("improvement", rows, xaxis, `P(${champion} is better)`, note, [even]);
}

function drawProfiles({ profiles, unit }) {
  const shown = profiles.filter(isShown);
  const traces = [
    ...shown.flatMap((line) => bandTraces(GROUPS.get(line.group), line, "hv")),
    ...shown.map((line) => lineTrace(GROUPS.get(line.group), line.x, line.value, { shape: "hv" })),
  ];
  const layout = { xaxis: axis(unit), yaxis: axis("share of runs above", { range: [-0.03, 1.03] }), height: Math.min(420, Math.max(260, 60 + 27 * shown.length)) };
  const rows = shown.flatMap((line) => line.x.map((x, i) => [line.group, x, line.value[i], line.low[i], line.high[i]]));
  const note = `Higher is better.${intervalNote(shown.filter((line) => line.low[0] === null).length, shown.length)}`;
  showFigure("profiles", { traces, layout }, { header: ["group", unit, "share_above", "low", "high"], rows }, note);
}

function drawComparison() {
  const comparison = chosenComparison();
  byId("final").hidden = !comparison;
  if (!comparison) return;
  const { ranking, tasks, unit } = comparison, shown = ranking.filter(isShown);
  const absent = GROUPS.size - ranking.length;
  byId("scope").textContent = [
    tasks.length > 1 ? `${tasks.join(", ")}.` : "",
    absent ? `Left out for lack of scores: ${counted(absent, "group")}.` : "",
  ].join(" ");
  if (shown.length) {
    drawIntervals("iqm", shown, axis(unit), "iqm", "The mean of the middle half of the runs.");
    drawProfiles(comparison);
  } else {
    for (const id of ["iqm", "profiles"]) showNothing(id, "No group that is shown has scores here.");
  }
  drawImprovement();
  const rows = ranking.map((row, place) => [place + 1, row.group, ...row.estimate, row.runs]);
  showTable("scores", ["rank", "group", "IQM", "low", "high", "runs"], rows);
}

function drawRuns() {
  const header = Object.keys(DATA.runs[0]).filter((key) => DATA.runs.some((run) => run[key] !== null));
  showTable("runs", header, DATA.runs.map((run) => header.map((key) => run[key])));
}

function drawGroups() {
  byId("groups").querySelectorAll("[aria-pressed]").forEach((button, index) => {
    button.setAttribute("aria-pressed", GROUPS.get(DATA.groups[index]).isShown);
  });
  drawTask();
  drawComparison();
}

function show(isWanted) {
  GROUPS.forEach((group) => { group.isShown = isWanted(group); });
  drawGroups();
}

function groupButton(own) {
  const onclick = () => show((group) => (group === own ? !group.isShown : group.isShown));
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = colour(own.index);
  return element("button", { onclick, ariaPressed: "true", title: "Show or hide" }, swatch, own.label);
}

function describeRuns(areSomeHidden) {
  const short = DATA.runs.filter((run) => run.iterations < run.planned_iterations).length;
  const unscored = DATA.runs.filter((run) => run.score === null).length;
  return [
    `${counted(DATA.runs.length, "run")} in ${counted(GROUPS.size, "group")} on ${counted(DATA.tasks.length, "task")}`,
    short && `${short} unfinished or stopped early`,
    unscored && `${unscored} with no score yet`,
    areSomeHidden && `the best ${GROUPS_SHOWN_AT_FIRST} groups are shown at first`,
  ].filter(Boolean).join(" · ");
}

function start() {
  const scope = ({ tasks }) => (tasks.length > 1 ? counted(tasks.length, "task") : tasks[0]);
  byId("task").append(...DATA.tasks.map((task) => new Option(task.name)));
  byId("comparison").append(...DATA.comparisons.map((c) => new Option(`${scope(c)}: ${c.unit}`)));
  byId("cautions").append(...DATA.cautions.map((text) => element("li", {}, text)));
  const isCrowded = GROUPS.size > GROUPS_SHOWN_AT_FIRST;
  const setAll = (name, isWanted) => element("button", { onclick: () => show(() => isWanted) }, name);
  byId("groups").append(...(isCrowded ? [setAll("All", true), setAll("None", false)] : []));
  byId("groups").append(...[...GROUPS.values()].map(groupButton));
  byId("summary").textContent = describeRuns(isCrowded);
  const redraws = { task: drawTask, axis: drawTask, seeds: drawTask, human: drawReturns, metric: drawMetric, comparison: drawComparison, champion: drawImprovement };
  for (const [id, redraw] of Object.entries(redraws)) byId(id).onchange = redraw;
  const ranked = new Set([...(chosenComparison()?.ranking ?? []).map((row) => row.group), ...DATA.groups]);
  const best = [...ranked].slice(0, GROUPS_SHOWN_AT_FIRST);
  drawRuns();
  show((group) => best.includes(group.label));
}

start();
