// The learning curves of one task.

const chosenCells = () => DATA.cells.filter((cell) => cell.task === STATE.task && isShown(cell));
// An offline run takes no steps, so its curves go by its updates.
const axisOf = (cell) => (STATE.axis === "env_steps" && Object.values(cell.means).some((own) => own.updates) ? "updates" : STATE.axis);

// All three figures share their x axis, and so its unit, title and zoom.
function sharedAxis() {
  const cells = chosenCells(), lines = cells.flatMap((cell) => Object.values(cell.means).map((own) => own[axisOf(cell)]));
  const last = lines.reduce((most, line) => Math.max(most, line?.x.at(-1) ?? 0), 0);
  const keys = [...new Set(cells.map(axisOf))].sort();
  const [unit, perUnit] = last > 7200 ? ["hours", 3600] : last > 600 ? ["minutes", 60] : ["seconds", 1];
  const steps = keys.map((key) => (key === "updates" ? key : "environment steps")).join(" or ");
  const scale = STATE.axis === "wall_seconds" ? { title: `wall time (${unit})`, perUnit } : { title: steps, perUnit: 1 };
  // A zoom from a longer task may lie past this one's end.
  const zoom = STATE.zooms[STATE.axis], isIgnored = zoom?.[0] > last;
  const isInView = (x) => !zoom || isIgnored || (x >= zoom[0] && x <= zoom[1]);
  return { ...scale, column: keys.join(" or "), key: STATE.axis, isIgnored, isInView };
}

function curveOf(cell, metric, rescale) {
  const key = axisOf(cell), mean = cell.means[metric][key];
  const ys = (values) => values.map((y) => (y === null ? null : rescale(y)));
  const runs = (STATE.seeds ? cell.seeds : []).flatMap(({ name, seed, parts }) => {
    // Every part has the axes, and one of them the metric.
    const part = parts.find((own) => own[key] && own[metric]);
    return part ? [{ name, seed, x: part[key], y: ys(part[metric]) }] : [];
  });
  return { group: GROUPS.get(cell.group), ...mean, value: ys(mean.value), low: ys(mean.low), high: ys(mean.high), runs };
}

const pointOf = (line, i) => estimateCells([line.value[i], line.low[i], line.high[i]]);

// The mean is dotted where some of the seeds have no value.
function meanTraces({ group, ...line }) {
  const most = Math.max(...line.seeds);
  const text = line.seeds.map((count, i) => `${estimateText(pointOf(line, i))}<br>${count} of ${most} seeds`);
  const whole = lineTrace(group, line.x, line.value, { dash: "dot", width: 1.5 }, { text });
  const complete = line.value.map((value, i) => (line.seeds[i] === most ? value : null));
  return [whole, lineTrace(group, line.x, complete, {}, { hoverinfo: "skip", hovertemplate: null })];
}

function curveTraces(curves, perUnit) {
  const xs = (values) => values.map((x) => (x === null ? null : x / perUnit));
  const scaled = curves.map((curve) => ({ ...curve, x: xs(curve.x) }));
  const seedTraces = ({ group, runs }) => runs.map(({ name, x, y }) =>
    lineTrace({ ...group, label: name }, xs(x), y, { width: 1, color: colour(group.index, 0.5) }, { connectgaps: true }));
  const behind = scaled.flatMap((curve) => (STATE.seeds ? seedTraces(curve) : bandTraces(curve.group, curve)));
  return [...behind, ...scaled.flatMap(meanTraces)];
}

function curveTable(curves, shared, title) {
  const start = ["group", "task", shared.column, title];
  const rowsOf = ({ group, runs, ...line }) => {
    const row = (x, ...rest) => [group.label, STATE.task, x, ...rest];
    if (!STATE.seeds) return line.x.map((x, i) => row(x, ...pointOf(line, i), line.seeds[i]));
    const singles = runs.flatMap(({ name, seed, x, y }) => x.map((own, i) => row(own, y[i], seed, name)));
    return [...line.x.map((x, i) => row(x, line.value[i], null, `mean of ${line.seeds[i]}`)), ...singles];
  };
  const header = [...start, ...(STATE.seeds ? ["seed", "run"] : ["low", "high", "seeds"])];
  return { header, rows: curves.flatMap(rowsOf).filter((row) => shared.isInView(row[2])) };
}

function curveNote(curves) {
  const lacking = curves.filter((line) => line.low.every((low) => low === null)).length;
  const behind = STATE.seeds ? "with a thin line for each seed" : lacking < curves.length && "with its 95% bootstrap interval";
  const isRagged = curves.some((line) => new Set(line.seeds).size > 1);
  const parts = ["Mean over seeds", behind, isRagged && "dotted where some seeds have no value"];
  return `${parts.filter(Boolean).join(", ")}.${STATE.seeds ? "" : intervalNote(lacking, curves.length)}`;
}

function drawCurves(id, metric, title, height, rescale = (y) => y) {
  const cells = chosenCells().filter((cell) => cell.means[metric]?.[axisOf(cell)]);
  if (!cells.length) return showNothing(id, "No run that is shown has logged this.");
  const shared = sharedAxis(), curves = cells.map((cell) => curveOf(cell, metric, rescale));
  const thinned = DATA.points ? ` Long curves are thinned to ${DATA.points} points.` : "";
  showFigure(id, {
    title: `${title} on ${STATE.task}, ${STATE.seeds ? "single seeds " : ""}by ${shared.title}`,
    note: curveNote(curves),
    hint: id === "returns" && `Drag to zoom, double-click to go back.${thinned}`,
    legend: cells.map((cell) => cell.group),
    zooms: { xaxis: shared, yaxis: { key: `${title} on ${STATE.task}` } },
    table: () => curveTable(curves, shared, title),
    draw: (width) => ({
      traces: curveTraces(curves, shared.perUnit),
      layout: { xaxis: axis(shared.title, width - 100, { rangemode: "tozero" }), yaxis: axis(title, height - 60), height },
    }),
  });
}

function drawReturns() {
  const { name, human } = chosenTask();
  byId("human").parentElement.hidden = !human;
  byId("returns").querySelector("h3").textContent = `Return on ${name}`;
  if (!human || !STATE.human) return drawCurves("returns", "return", "return", 450);
  const [random, expert] = human;
  drawCurves("returns", "return", "human-normalised score", 450, (y) => (y - random) / (expert - random));
}

function drawMetric() {
  const logged = new Set(chosenCells().flatMap((cell) => Object.keys(cell.means)));
  const names = [...logged].filter((name) => name !== "return" && name !== "steps_per_second").sort();
  const fallback = names.find((name) => name === "loss") ?? names.find((name) => name.includes("loss"));
  const metric = offer("metric", names, STATE.metric, fallback);
  drawCurves("metrics", metric, metric, 178);
}

SECTIONS.push(() => {
  offer("task", DATA.tasks.map((task) => task.name), STATE.task);
  byId("axis").value = STATE.axis;
  for (const id of ["seeds", "human"]) byId(id).checked = STATE[id];
  byId("unzoom").hidden = !Object.values(STATE.zooms).some(Boolean);
  drawReturns();
  drawMetric();
  drawCurves("throughput", "steps_per_second", "steps a second", 178);
});

Object.assign(CONTROLS, {
  task: (task) => change({ task, pooled: null }),
  axis: (axis) => change({ axis }),
  seeds: (seeds) => change({ seeds }),
  human: (human) => change({ human }),
  metric: (metric) => change({ metric }, [drawMetric]),
  unzoom: () => change({ zooms: {} }),
});
