// A section for each search: its finalists, its progress, and the score against each setting.

function searchSection(search, id) {
  const card = (name, title) => element("figure", { id: `${id}-${name}` }, element("figcaption", {}, element("h3", {}, title)));
  const settings = search.space.map(([name], index) => card(index, name));
  return element("section", { id },
    element("div", { className: "bar" }, element("h2", {}, `Search in ${search.name}`)),
    card("finalists", "On fresh seeds"),
    element("div", { className: "grid even" }, card("progress", "Best so far"), ...settings));
}

function drawFinalists({ name, finalists, space, unit }, id) {
  if (!finalists.length) return showNothing(id, "The search has not reached its fresh seeds yet.");
  const cells = (texts) => [0, 1, 2].map((i) => (texts[i] ? { number: Number(texts[i]), text: texts[i] } : null));
  const rows = finalists.map((own) => [own.name, ...cells(own.texts), ...own.values]);
  const header = ["trial", "IQM", "low", "high", ...space.map(([setting]) => setting)];
  const note = `The ${unit} on seeds that played no part in the search, with its 95% bootstrap interval.`;
  showTable(id, `Finalists of ${name}`, { header, rows }, note);
}

function drawProgress({ name, progress, unit }, id) {
  if (!progress.length) return showNothing(id, "No trial has a score yet.");
  const [x, y] = [0, 1].map((i) => progress.map((point) => point[i]));
  showFigure(id, {
    title: `Best so far in ${name}`,
    note: "The best score of any trial after each round. It is partly luck, and so too high.",
    zooms: { xaxis: { key: `${id} steps` }, yaxis: { key: `${id} score` } },
    table: () => ({ header: ["steps", unit], rows: progress }),
    draw: (width) => ({
      traces: [lineTrace({ label: "best so far", index: 0 }, x, y, { shape: "hv" }, { mode: "lines+markers" })],
      layout: { xaxis: axis("steps of all runs", width - 100, { rangemode: "tozero" }), yaxis: axis(unit, 240), height: 300 },
    }),
  });
}

// The items of a list get a place each, around which their trials are spread.
function settingAxis(range, values, width) {
  if (!range.startsWith("[")) return { place: Number, more: { type: range.startsWith("log") ? "log" : "linear", exponentformat: "e" } };
  const isNumeric = values.every((value) => Number.isFinite(Number(value)));
  const items = [...new Set(values)].sort(isNumeric ? (a, b) => a - b : COLLATOR.compare);
  const ticks = { tickvals: items.map((_, i) => i), ticktext: items.map((item) => wrapped(item, Math.max(60, (width - 100) / items.length))) };
  const place = (value, trial) => items.indexOf(value) + 0.4 * (((0.618 * trial + 0.5) % 1) - 0.5);
  return { place, more: { ...ticks, range: [-0.5, items.length - 0.5] } };
}

function drawSetting({ space, trials, rungs, failures, unit }, index, id) {
  if (!trials.length) return showNothing(id, "No trial has a score yet.");
  const [setting, range] = space[index], values = trials.map((trial) => trial.values[index]);
  const draw = (width) => {
    const { place, more } = settingAxis(range, values, width);
    const points = trials.map((trial, i) => ({ ...trial, value: values[i], x: place(values[i], i) }));
    const traces = rungs.map((iterations, rung) => {
      const own = points.filter((point) => point.iterations === iterations);
      return {
        x: own.map((point) => point.x), y: own.map((point) => point.score),
        text: own.map((point) => wrapped(`${point.name}: ${point.value}`)),
        name: counted(iterations, "iteration"), mode: "markers",
        marker: { color: colour(rungs.length - 1 - rung, 0.8), size: 8 },
        hovertemplate: "%{text}<br>%{y:,.4~r}<extra></extra>",
      };
    });
    const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
    const axes = { xaxis: axis(setting, width - 100, more), yaxis: axis(unit, 240) };
    return { traces, layout: { ...axes, height: 300, showlegend: true, legend, margin: { t: 30 } } };
  };
  const rows = trials.map((trial, i) => [trial.name, values[i], trial.iterations, trial.score]);
  showFigure(id, {
    title: `Score against ${setting}`,
    note: `Each trial's score where it stopped.${failures ? ` Left out: ${counted(failures, "failed trial")}.` : ""}`,
    zooms: { xaxis: { key: `${id} value` }, yaxis: { key: `${id} score` } },
    table: () => ({ header: ["trial", setting, "iterations", unit], rows }),
    draw,
  });
}

SECTIONS.push(() => DATA.searches.forEach((search, number) => {
  const id = `search${number}`;
  if (!byId(id)) byId("searches").append(searchSection(search, id));
  drawFinalists(search, `${id}-finalists`);
  drawProgress(search, `${id}-progress`);
  search.space.forEach((_, index) => drawSetting(search, index, `${id}-${index}`));
}));
