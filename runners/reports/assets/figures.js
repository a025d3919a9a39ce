// Traces and layouts for plotly.js.

// The first six are Okabe and Ito's, which colour-blind readers can tell apart.
const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4bb8", "#7a7a7a", "#8c564b", "#9aa300"];
const FONT = { family: "system-ui, Helvetica, Arial, sans-serif", size: 12, color: "#1d2433" };
const CONFIG = { displayModeBar: false, showSendToCloud: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false };
const LINE_HEIGHT = 1.3 * FONT.size;
const SAVED_WIDTH = 900;
const RULER = document.createElement("canvas").getContext("2d");

function colour(index, opacity = 1) {
  if (index >= PALETTE.length) return `hsla(${Math.round(index * 137.5) % 360}, 60%, ${35 + (index % 3) * 10}%, ${opacity})`;
  const channels = PALETTE[index].match(/\w\w/g).map((pair) => parseInt(pair, 16));
  return `rgba(${channels}, ${opacity})`;
}

// Plotly reads a label as markup, and '%{' in it as a template.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");
}

// Breaks text into lines of at most this width: at spaces if it can, or else inside a name.
function linesOf(text, pixels, size = FONT.size) {
  RULER.font = `${size}px ${FONT.family}`;
  const fits = (line) => RULER.measureText(line.trimEnd()).width <= pixels;
  const split = (pieces, pattern) => pieces.flatMap((piece) => (fits(piece) ? piece : piece.split(pattern)));
  const lines = [""];
  for (const piece of [/(?<= )/, JOINTS, /(?:)/u].reduce(split, [text])) {
    if (lines.at(-1) && !fits(lines.at(-1) + piece)) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines.map((line) => plain(line.trimEnd()));
}

const wrapped = (text, pixels = 280) => linesOf(text, pixels).join("<br>");

function axis(title, pixels, more = {}) {
  return { title: { text: wrapped(title, pixels), standoff: 8, font: FONT }, gridcolor: "#edeff3", zeroline: false, automargin: true, ticklabelstandoff: 5, ...more };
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
    x, y, name: plain(group.label), showlegend: false,
    mode: y.filter((value) => value !== null).length > 1 ? "lines" : "markers",
    line: { color: colour(group.index), width: 2, ...style },
    marker: { color: colour(group.index) },
    hovertemplate: `${wrapped(group.label)}<br>${more.text ? "%{text}" : "%{y:,.4~r}"} at %{x:,.8~r}<extra></extra>`,
    ...more,
  };
}

// Draws one row for each estimate: a point, on a bar for its interval if it has one.
function intervalFigure(rows, title, width) {
  const traces = rows.flatMap(({ group, estimate: [value, low, high], cells }, place) => {
    if (cells[0] === null) return []; // All its runs diverged.
    const { index } = GROUPS.get(group);
    const bar = { x: [low, high], y: [place, place], mode: "lines", hoverinfo: "skip", line: { width: 14, color: colour(index, 0.35) } };
    const point = { marker: { color: colour(index), size: 10 }, hovertemplate: `${estimateText(cells)}<extra></extra>` };
    return [...(low === null ? [] : [bar]), { x: [value], y: [place], mode: "markers", ...point }];
  });
  const labels = rows.map((row) => linesOf(row.group, 0.5 * width));
  const ticks = { tickvals: rows.map((_, place) => place), ticktext: labels.map((lines) => lines.join("<br>")), ticklabelstandoff: 8 };
  const yaxis = axis("", width, { ...ticks, range: [rows.length - 0.5, -0.5], fixedrange: true });
  const rowHeight = 12 + LINE_HEIGHT * Math.max(...labels.map((lines) => lines.length));
  const height = Math.max(260, 50 + LINE_HEIGHT * linesOf(title, 0.4 * width).length + rows.length * rowHeight);
  const widest = Math.max(...labels.flat().map((line) => RULER.measureText(line).width));
  const margin = { l: Math.max(50, 16 + Math.min(widest, 0.5 * width)) };
  return { traces, layout: { xaxis: axis(title, 0.4 * width), yaxis, height, margin } };
}

// Returns the range of each axis that is zoomed, in the unit that it is drawn in.
function viewOf({ zooms }) {
  const rangeOf = ({ key, perUnit = 1, isIgnored }) => (isIgnored ? undefined : STATE.zooms[key]?.map((end) => end / perUnit));
  return Object.fromEntries(Object.entries(zooms).map(([name, zoom]) => [name, rangeOf(zoom)]));
}

// Whether the span of some numbers meets a range. With no range, the whole axis is in view.
function meets(range, ...numbers) {
  const known = numbers.filter((number) => number !== null);
  return known.length > 0 && (!range || (Math.max(...known) >= range[0] && Math.min(...known) <= range[1]));
}

// Returns the indices of a line's points that are in view, by their value or their band. A piece of
// the line may cross the view between two points that are not, and then those two count.
function pointsInView({ x, value, low = [], high = [] }, { xaxis, yaxis }, shape = "linear") {
  const heights = (i) => [value[i], low[i] ?? value[i], high[i] ?? value[i]];
  const isInView = (i) => meets(xaxis, x[i]) && meets(yaxis, ...heights(i));
  const crosses = (i, next = i + 1) => {
    if (i < 0 || next === x.length || value[i] === null || value[next] === null) return false;
    if (isInView(i) || isInView(next) || !meets(xaxis, x[i], x[next])) return false;
    const ends = xaxis ? [Math.max(x[i], xaxis[0]), Math.min(x[next], xaxis[1])] : [x[i], x[next]];
    const shares = ends.map((end) => (end - x[i]) / (x[next] - x[i])).map((share) => (shape === "hv" ? Math.floor(share) : share));
    return meets(yaxis, ...shares.flatMap((share) => heights(i).map((y, k) => y + share * (heights(next)[k] - y))));
  };
  return [...x.keys()].filter((i) => isInView(i) || crosses(i - 1) || crosses(i));
}

function figureAt(figure, width) {
  const { traces, layout } = figure.draw(width), margin = { l: 50, r: 14, t: 8, b: 40, ...layout.margin };
  for (const [name, range] of Object.entries(viewOf(figure))) Object.assign(layout[name], range && { range, autorange: false });
  return { data: traces, layout: { font: FONT, showlegend: false, hovermode: "closest", ...layout, width, margin } };
}

// The page has one legend for all its figures, but a saved figure needs its own, and its caption.
function saveImage(figure, format) {
  const { data, layout } = figureAt(figure, SAVED_WIDTH), room = SAVED_WIDTH - 90;
  const blocks = [
    { lines: linesOf(figure.title, room, 16), size: 16 },
    { lines: linesOf(figure.note, room), size: FONT.size },
    ...(figure.legend ?? []).map((group) => ({ lines: linesOf(group.label, room), size: FONT.size, group })),
  ];
  const heightOf = ({ lines, size }) => 4 + 1.3 * size * lines.length;
  const top = blocks.reduce((sum, block) => sum + heightOf(block), 24);
  const corner = { xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "left", yanchor: "top", align: "left", showarrow: false };
  const swatch = { ...corner, type: "line", xsizemode: "pixel", ysizemode: "pixel", xanchor: 0, yanchor: 1, x0: 0, x1: 22 };
  // Labels may take much of the left side, and the caption starts above those.
  const left = layout.margin.l - 50;
  const annotations = [], shapes = [...(layout.shapes ?? [])];
  let y = top - 12;
  for (const block of blocks) {
    const { lines, size, group } = block;
    annotations.push({ ...corner, text: lines.join("<br>"), font: { size }, xshift: group ? 28 : -left, yshift: y });
    if (group) shapes.push({ ...swatch, y0: y - 9, y1: y - 9, line: { color: colour(group.index), width: 3 } });
    y -= heightOf(block);
  }
  const margin = { ...layout.margin, t: top };
  const size = { width: SAVED_WIDTH, height: Math.ceil(top + Math.max(layout.height, figure.legend ? 440 : 0)) };
  const options = { format, filename: fileName(figure.title), ...size, scale: format === "png" ? 2 : 1 };
  return Plotly.downloadImage({ data, layout: { ...layout, ...size, margin, annotations, shapes } }, options);
}

function followZoom(plot, zooms) {
  plot.removeAllListeners("plotly_relayout");
  plot.removeAllListeners("plotly_doubleclick");
  plot.on("plotly_doubleclick", () => change({ zooms: {} }));
  plot.on("plotly_relayout", (changes) => {
    const ranges = Object.entries(zooms)
      .filter(([name]) => Object.keys(changes).some((changed) => changed.startsWith(`${name}.range`)))
      .map(([name, { key, perUnit = 1 }]) => [key, plot.layout[name].range.map((end) => end * perUnit)]);
    change({ zooms: { ...STATE.zooms, ...Object.fromEntries(ranges) } });
  });
}

// Shows a figure, or its values if the reader asks for them. `figure` has:
//   title, note   what it shows, which a saved figure carries too
//   hint          more for the note, on the page alone
//   draw(width)   returns its traces and layout
//   table(view)   returns the table of what lies in those ranges of its axes
//   legend        the label and index of each colour, unless it names them itself
//   zooms         a key in STATE.zooms for each axis; axes with one key zoom together
function showFigure(id, figure) {
  const isTable = STATE.tables[id] === true, view = viewOf(figure);
  const zoomed = Object.values(view).some(Boolean) && "The figure is zoomed, and these are the values in view.";
  const { plot, values } = fillCard(id, sentences(figure.note, isTable ? zoomed : figure.hint), {
    Table: () => {
      changeEntry("tables", id, !isTable, [() => showFigure(id, figure)]);
      byId(id).scrollIntoView({ block: "nearest" });
    },
    SVG: () => saveImage(figure, "svg"),
    PNG: () => saveImage(figure, "png"),
    CSV: () => saveCsv(figure.title, sorted(id, figure.table(view))),
  });
  byId(id).querySelector("[name=Table]").ariaPressed = String(isTable);
  [plot.hidden, values.hidden] = [isTable, !isTable];
  if (isTable) return drawTable(id, values, figure.table(view));
  Object.assign(plot, { role: "img", ariaLabel: `${figure.title}. The Table button gives its values.` });
  Plotly.react(plot.firstChild, { ...figureAt(figure, plot.offsetWidth), config: CONFIG });
  followZoom(plot.firstChild, figure.zooms);
}
