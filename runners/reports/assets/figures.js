// Traces and layouts for plotly.js.

// The first six are Okabe and Ito's, which colour-blind readers can tell apart.
const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4bb8", "#7a7a7a", "#8c564b", "#9aa300"];
const FONT = { family: "system-ui, Helvetica, Arial, sans-serif", size: 12, color: "#1d2433" };
const CONFIG = { displayModeBar: false, showSendToCloud: false, responsive: true };

function colour(index, opacity = 1) {
  if (index >= PALETTE.length) return `hsla(${Math.round(index * 137.5) % 360}, 60%, ${35 + (index % 3) * 10}%, ${opacity})`;
  const channels = PALETTE[index].match(/\w\w/g).map((pair) => parseInt(pair, 16));
  return `rgba(${channels}, ${opacity})`;
}

// Plotly reads a label as markup, and '%{' in it as a template.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");
}

function wrapped(label) {
  return label.match(/\S.{0,43}(?=\s|$)|\S{1,44}/g).map(plain).join("<br>");
}

function axis(title, more = {}) {
  return { title: { text: plain(title), standoff: 8, font: FONT }, gridcolor: "#edeff3", zeroline: false, automargin: true, ...more };
}

// Returns the indices of each unbroken stretch of values that are not null.
function stretches(values) {
  const found = [];
  values.forEach((value, i) => {
    if (value === null) return;
    if (i === 0 || values[i - 1] === null) found.push([]);
    found.at(-1).push(i);
  });
  return found;
}

function bandTraces(group, line, shape = "linear") {
  const edge = { mode: "lines", line: { width: 0, shape }, hoverinfo: "skip", showlegend: false };
  return stretches(line.low).flatMap((indices) => {
    const pick = (values) => indices.map((i) => values[i]);
    const fill = { fill: "tonexty", fillcolor: colour(group.index, 0.14) };
    return [{ ...edge, x: pick(line.x), y: pick(line.low) }, { ...edge, ...fill, x: pick(line.x), y: pick(line.high) }];
  });
}

function lineTrace(group, x, y, style = {}, more = {}) {
  return {
    x, y, name: plain(group.label),
    mode: y.filter((value) => value !== null).length > 1 ? "lines" : "markers",
    line: { color: colour(group.index), width: 2, ...style },
    marker: { color: colour(group.index) },
    hovertemplate: `${wrapped(group.label)}<br>%{y:,.4~r} at %{x:,.8~r}<extra></extra>`,
    ...more,
  };
}

// The mean is dotted where some of the seeds have no value.
function meanTraces(group, line) {
  const most = Math.max(...line.seeds);
  const hover = { text: line.seeds.map((count) => `${count} of ${most} seeds`), showlegend: false };
  const whole = lineTrace(group, line.x, line.value, { dash: "dot", width: 1.5 }, hover);
  whole.hovertemplate = whole.hovertemplate.replace("<extra>", "<br>%{text}<extra>");
  const complete = line.value.map((value, i) => (line.seeds[i] === most ? value : null));
  return [whole, lineTrace(group, line.x, complete, {}, { hoverinfo: "skip", hovertemplate: null })];
}

function seedTrace(group, name, x, y) {
  const style = { width: 1, color: colour(group.index, 0.5) };
  return lineTrace({ ...group, label: name }, x, y, style, { showlegend: false, connectgaps: true });
}

// Draws one row for each estimate: a point, on a bar for its interval if it has one.
function intervalFigure(rows, xaxis) {
  const traces = rows.flatMap(({ group, estimate: [value, low, high] }, place) => {
    const range = low === null ? "" : ` (${formatNumber(low)} to ${formatNumber(high)})`;
    const bar = { x: [low, high], y: [place, place], mode: "lines", hoverinfo: "skip", line: { width: 14, color: colour(group.index, 0.35) } };
    const point = { marker: { color: colour(group.index), size: 10 }, hovertemplate: `${formatNumber(value)}${range}<extra></extra>` };
    return [...(low === null ? [] : [bar]), { x: [value], y: [place], mode: "markers", cliponaxis: false, ...point }];
  });
  const labels = rows.map((row) => wrapped(row.group.label));
  const lines = Math.max(...labels.map((label) => label.split("<br>").length));
  const ticks = { tickvals: rows.map((_, place) => place), ticktext: labels, ticklabelstandoff: 8 };
  const yaxis = axis("", { ...ticks, range: [rows.length - 0.5, -0.5], fixedrange: true });
  return { traces, layout: { xaxis, yaxis, height: Math.max(260, 60 + rows.length * (12 + 15 * lines)) } };
}

// The page has one legend for all its figures, but a saved figure needs its own.
function saveImage(id, format, traces, layout, hasLegend) {
  const entries = hasLegend ? traces.filter((trace) => trace.showlegend !== false).length : 0;
  const legend = { orientation: "h", yanchor: "bottom", y: 1.02, traceorder: "normal" };
  const figure = { data: traces, layout: { ...layout, showlegend: hasLegend, legend, height: undefined } };
  const size = { width: 900, height: hasLegend ? 480 + 20 * entries : layout.height };
  return Plotly.downloadImage(figure, { format, filename: id, ...size, scale: format === "png" ? 2 : 1 });
}

function showFigure(id, { traces, layout }, { header, rows }, note, hasLegend = true) {
  const full = { font: FONT, margin: { l: 50, r: 14, t: 8, b: 40 }, showlegend: false, hovermode: "closest", ...layout };
  const content = fillCard(id, note, {
    SVG: () => saveImage(id, "svg", traces, full, hasLegend),
    PNG: () => saveImage(id, "png", traces, full, hasLegend),
    CSV: () => saveCsv(id, header, rows),
  });
  if (!content.firstChild) content.append(element("div"));
  Plotly.react(content.firstChild, traces, full, CONFIG);
}
