// A section for each search: its finalists, its progress, and the score against each setting.

const rungsOf = ({ rungs }) => rungs.map((iterations, rung) => ({ iterations, label: counted(iterations, "iteration"), index: rungs.length - 1 - rung }));
const isRungShown = (search, iterations) => !STATE.hiddenRungs[`${iterations} of ${search.name}`];

// Returns the names of the trials whose groups the reader has turned off. Those that a crowded report
// hides at first stay, since its best 12 would give a false picture of the search.
function hiddenTrials({ name }) {
  const start = name === "." ? "" : `${name}/`, shown = new Map();
  for (const run of DATA.runs) {
    const path = run.run.replaceAll("\\", "/"), trial = path.slice(start.length).replace(/^fresh\//, "").split("/")[0];
    if (path.startsWith(start)) shown.set(trial, shown.get(trial) || !STATE.turnedOff.includes(run.group));
  }
  return new Set([...shown.keys()].filter((trial) => !shown.get(trial)));
}

function searchSection(search, id) {
  const card = (name, title) => element("figure", { id: `${id}-${name}` }, element("figcaption", {}, element("h3", {}, title)));
  const settings = search.space.map(([name], index) => card(index, name));
  const toggle = ({ iterations }) => () => changeEntry("hiddenRungs", `${iterations} of ${search.name}`, isRungShown(search, iterations));
  const rungs = rungsOf(search).map((rung) => chip(rung, toggle(rung)));
  return element("section", { id },
    element("div", { className: "bar" }, element("h2", {}, `Search in ${search.name}`), element("p", { id: `${id}-winner` }, search.verdict)),
    card("finalists", "On fresh seeds"),
    element("div", { id: `${id}-rungs`, className: "chips", role: "group", ariaLabel: "Rungs to show" }, "Rungs", ...rungs),
    element("div", { className: "grid even" }, card("progress", "Best so far"), ...settings));
}

function drawFinalists({ name, finalists, space, tasks, basis }, hidden, id) {
  if (!finalists.length) return showNothing(id, "The search has not reached its fresh seeds yet.");
  const rows = finalists
    .filter((own) => !hidden.has(own.name))
    .map((own) => [own.name, ...roundedCells(own.texts), countCell(own.rank), countCell(own.runs), ...own.onTasks.map(roundedCell), ...own.values, basis]);
  if (!rows.length) return showNothing(id, "Every finalist is hidden.");
  const header = ["trial", "IQM", "low", "high", "rank", "runs", ...tasks, ...space.map(([setting]) => setting), "basis"];
  const note = sentences("The interquartile mean on seeds that played no part in the search, with its 95% interval.", basis);
  showTable(id, `Finalists of ${name}`, { header, rows, onlySaved: ["basis"] }, note);
}

// `leftOut` says what the reader has hidden, since a saved figure must say so too.
function drawProgress(search, trials, leftOut, id) {
  const { name, rounds, unit } = search, x = [], value = [];
  const results = trials.flatMap((trial) => trial.results).filter((result) => isRungShown(search, result.iterations));
  for (const { round, steps } of rounds) {
    const best = results.reduce((most, own) => (own.round <= round ? Math.max(most, own.score) : most), -Infinity);
    if (best === -Infinity) continue;
    x.push(steps);
    value.push(best);
  }
  if (!x.length) return showNothing(id, "No trial that is shown has a score.");
  showFigure(id, {
    title: `Best so far in ${name}`,
    note: sentences("The best score of any trial after each round. It is partly luck, and so too high.", leftOut),
    zooms: { xaxis: { key: `${id} steps` }, yaxis: { key: `${id} score` } },
    table: (view) => ({ header: ["steps", unit], rows: pointsInView({ x, value }, view, "hv").map((i) => [x[i], value[i]]) }),
    draw: (width) => ({
      traces: [lineTrace({ label: "best so far", index: 0 }, x, value, { shape: "hv" }, { mode: "lines+markers" })],
      layout: { xaxis: axis("steps of all runs", width - 100, { rangemode: "tozero" }), yaxis: axis(unit, 240), height: 300 },
    }),
  });
}

// The items of a list get a place each, around which their trials are spread.
function settingScale(range, values) {
  if (range.startsWith("log")) {
    // With more ticks, plotly labels every digit of a decade, and the labels overlap.
    const nticks = Math.max(3, Math.ceil(Math.log10(Math.max(...values) / Math.min(...values))));
    return { place: Number, options: () => ({ type: "log", exponentformat: "e", minorloglabels: "complete", nticks }) };
  }
  if (!range.startsWith("[")) return { place: Number, options: () => ({ type: "linear", exponentformat: "e" }) };
  const isNumeric = values.every((value) => Number.isFinite(Number(value)));
  const items = [...new Set(values)].sort(isNumeric ? (a, b) => a - b : COLLATOR.compare);
  const ticktext = (width) => items.map((item) => wrapped(item, Math.max(60, (width - 100) / items.length)));
  return {
    place: (value, trial) => items.indexOf(value) + 0.4 * (((0.618 * trial + 0.5) % 1) - 0.5),
    options: (width) => ({ tickvals: [...items.keys()], ticktext: ticktext(width), range: [-0.5, items.length - 0.5] }),
  };
}

function drawSetting(search, trials, leftOut, index, id) {
  const [setting, range] = search.space[index], { unit } = search;
  const { place, options } = settingScale(range, search.trials.map((trial) => trial.values[index]));
  const points = trials
    .map(({ name, number, values, results }) => ({ name, value: values[index], x: place(values[index], number), ...results.at(-1) }))
    .filter((point) => isRungShown(search, point.iterations));
  if (!points.length) return showNothing(id, "No trial that is shown has a score.");
  const pointsAt = ({ iterations }) => points.filter((point) => point.iterations === iterations);
  const rungs = rungsOf(search).filter((rung) => pointsAt(rung).length);
  const traceOf = (rung) => ({
    x: pointsAt(rung).map((point) => point.x), y: pointsAt(rung).map((point) => point.score),
    text: pointsAt(rung).map((point) => wrapped(`${point.name}: ${point.value}`)),
    mode: "markers", marker: { color: colour(rung.index, 0.8), size: 8 },
    hovertemplate: `%{text}<br>%{y:,.4~r} after ${rung.label}<extra></extra>`,
  });
  // The range of a logarithmic axis is one of exponents.
  const along = range.startsWith("log") ? Math.log10 : Number;
  const inView = ({ xaxis, yaxis }) => points.filter((point) => meets(xaxis, along(point.x)) && meets(yaxis, point.score));
  const rowOf = (point) => [point.name, point.value, point.iterations, point.score];
  showFigure(id, {
    title: `Score against ${setting}`,
    note: sentences("Each trial's score where it stopped, in the colour of that rung.", leftOut),
    legend: rungs,
    zooms: { xaxis: { key: `${id} value` }, yaxis: { key: `${id} score` } },
    table: (view) => ({ header: ["trial", setting, "iterations", unit], rows: inView(view).map(rowOf) }),
    draw: (width) => ({
      traces: rungs.map(traceOf),
      layout: { xaxis: axis(setting, width - 100, options(width)), yaxis: axis(unit, 240), height: 300 },
    }),
  });
}

SECTIONS.push(() => DATA.searches.forEach((search, number) => {
  const id = `search${number}`, hidden = hiddenTrials(search), trials = search.trials.filter((trial) => !hidden.has(trial.name));
  if (!byId(id)) byId("searches").append(searchSection(search, id));
  search.rungs.forEach((iterations, i) => { byId(`${id}-rungs`).children[i].ariaPressed = String(isRungShown(search, iterations)); });
  const hiddenRungs = search.rungs.filter((iterations) => !isRungShown(search, iterations));
  const counts = { "failed trial": search.failures, "hidden trial": search.trials.length - trials.length, "hidden rung": hiddenRungs.length };
  const absent = Object.entries(counts).filter(([, count]) => count).map(([noun, count]) => counted(count, noun));
  const leftOut = absent.length && `Left out: ${absent.join(", ")}.`;
  drawFinalists(search, hidden, `${id}-finalists`);
  drawProgress(search, trials, leftOut, `${id}-progress`);
  search.space.forEach((_, index) => drawSetting(search, trials, leftOut, index, `${id}-${index}`));
}));
