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
  const inTime = { title: `wall time (${unit})`, column: `wall_${unit}`, perUnit };
  const scale = STATE.axis === "wall_seconds" ? inTime : { title: steps, column: keys.join(" or "), perUnit: 1 };
  // A zoom from a longer task may lie past this one's end.
  return { ...scale, key: STATE.axis, isIgnored: STATE.zooms[STATE.axis]?.[0] > last };
}

function curveOf(cell, metric, perUnit, rescale) {
  const key = axisOf(cell), mean = cell.means[metric][key];
  const xs = (values) => values.map((x) => x / perUnit), ys = (values) => values.map((y) => (y === null ? null : rescale(y)));
  const runs = (STATE.seeds ? cell.seeds : []).flatMap(({ name, seed, parts }) => {
    // Every part has the axes, and one of them the metric.
    const part = parts.find((own) => own[key] && own[metric]);
    const placed = (values) => values.filter((_, i) => part[key][i] !== null);
    return part ? [{ name, seed, x: xs(placed(part[key])), value: ys(placed(part[metric])) }] : [];
  });
  const band = { low: ys(mean.low), high: ys(mean.high) };
  return { group: GROUPS.get(cell.group), x: xs(mean.x), value: ys(mean.value), ...band, seeds: mean.seeds, total: mean.total, runs };
}

const pointOf = (line, i) => estimateCells([line.value[i], line.low[i], line.high[i]]);

// The mean is dotted where some of the seeds have no value.
function meanTraces({ group, ...line }) {
  const text = line.seeds.map((count, i) => `${estimateText(pointOf(line, i))}<br>${count} of ${line.total} seeds`);
  const whole = lineTrace(group, line.x, line.value, { dash: "dot", width: 1.5 }, { text });
  const complete = line.value.map((value, i) => (line.seeds[i] === line.total ? value : null));
  return [whole, lineTrace(group, line.x, complete, {}, { hoverinfo: "skip", hovertemplate: null })];
}

function curveTraces(curves) {
  const seedTraces = ({ group, runs }) => runs.map(({ name, x, value }) =>
    lineTrace({ ...group, label: name }, x, value, { width: 1, color: colour(group.index, 0.5) }));
  const behind = curves.flatMap((curve) => (STATE.seeds ? seedTraces(curve) : bandTraces(curve.group, curve)));
  return [...behind, ...curves.flatMap(meanTraces)];
}

function curveTable(curves, columns, view) {
  const rowsOf = ({ group, runs, ...line }) => {
    const rows = (own, rest) => pointsInView(own, view).map((i) => [group.label, STATE.task, own.x[i], ...rest(i)]);
    if (!STATE.seeds) return rows(line, (i) => [...pointOf(line, i), line.seeds[i], line.total]);
    return [
      ...rows({ x: line.x, value: line.value }, (i) => [line.value[i], null, `mean of ${line.seeds[i]}`]),
      ...runs.flatMap((run) => rows(run, (i) => [run.value[i], seedCell(run.seed), run.name])),
    ];
  };
  const header = ["group", "task", ...columns, ...(STATE.seeds ? ["seed", "run"] : ["low", "high", "seeds", "of"])];
  return { header, rows: curves.flatMap(rowsOf), onlySaved: ["task"] };
}

function curveNote(curves) {
  const lacking = curves.filter((line) => line.low.every((low) => low === null)).length;
  const behind = STATE.seeds ? "with a thin line for each seed" : lacking < curves.length && "with its 95% interval";
  const isRagged = curves.some((line) => line.seeds.some((count) => count < line.total));
  const parts = ["Mean over seeds", behind, isRagged && "dotted where some seeds have no value"];
  return `${parts.filter(Boolean).join(", ")}.${STATE.seeds ? "" : intervalNote(lacking, curves.length)}`;
}

function drawCurves(id, metric, title, height, rescale = (y) => y) {
  const cells = chosenCells().filter((cell) => cell.means[metric]?.[axisOf(cell)]);
  if (!cells.length) return showNothing(id, "No run that is shown has logged this.");
  const shared = sharedAxis(), curves = cells.map((cell) => curveOf(cell, metric, shared.perUnit, rescale));
  const shortfalls = id === "returns" ? chosenCells().map((cell) => cell.note) : [];
  const dragging = !matchMedia("(pointer: coarse)").matches && "Drag to zoom, double-click to go back.";
  showFigure(id, {
    title: `${title} on ${STATE.task}, ${STATE.seeds ? "single seeds " : ""}by ${shared.title}`,
    note: sentences(curveNote(curves), ...shortfalls, DATA.points && `Long curves are thinned to ${DATA.points} points.`),
    hint: id === "returns" && dragging,
    legend: curves.map((curve) => curve.group),
    zooms: { xaxis: shared, yaxis: { key: `${id} ${title} on ${STATE.task}` } },
    table: (view) => curveTable(curves, [shared.column, title], view),
    draw: (width) => ({
      traces: curveTraces(curves),
      layout: { xaxis: axis(shared.title, width - 100, { rangemode: "tozero" }), yaxis: axis(title, height - 60), height },
    }),
  });
}

function drawReturns() {
  const { name, human } = chosenTask(), title = returnName(name);
  byId("human").parentElement.hidden = !human;
  byId("returns").querySelector("h3").textContent = `${title} on ${name}`;
  if (!human || !STATE.human) return drawCurves("returns", "return", title, 450);
  const [random, expert] = human;
  drawCurves("returns", "return", `Human-normalised ${title.toLowerCase()}`, 450, (y) => (y - random) / (expert - random));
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
