// Tables that sort, and CSV files. A cell is text, a number, null, or a { number, text }.
// That sorts by its number and shows its text. A file gets the number, or what it has as `saved`.

const ROWS_AT_A_TIME = 300;
const COLLATOR = new Intl.Collator("en", { numeric: true });

// Where a long name or path may break, which is never inside a number.
const JOINTS = /(?<=[=_/])|(?<=\.)(?!\d)/;

const valueOf = (cell) => cell?.number ?? cell;
const textOf = (cell) => cell?.text ?? (typeof cell === "number" ? formatNumber(cell) : cell ?? "–");
// Takes a text such as "8 of 10", or a tied rank's "=1", which a spreadsheet would run as a formula.
const countCell = (text) => (text ? { number: Number(text.match(/\d+/)), text, saved: text.replace(/^=(.*)/, "$1=") } : null);
const seedCell = (seed) => (seed === null ? null : { number: seed, text: String(seed) });

function formatNumber(number) {
  const digits = Math.abs(number) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return number.toLocaleString("en-US", digits);
}

// Writes a point of a line, and its interval, to the digits that Estimate.texts keeps in Python.
function estimateCells([value, low, high]) {
  if (low === null || low === high) return [value, low, high];
  const numbers = [value, low, high], exponent = (number) => Math.floor(Math.log10(number));
  const largest = Math.max(...numbers.map(Math.abs)), width = Math.max(...numbers) - Math.min(...numbers);
  const decimals = Math.min(20, Math.max(1 - exponent(width), Math.min(0, 2 - exponent(largest))));
  const step = 10 ** Math.max(0, -decimals);
  const rounded = (number) => (decimals < 0 ? Math.round(number / step) * step : +number.toFixed(decimals));
  return numbers.map((number) => ({ number, text: rounded(number).toFixed(Math.max(0, decimals)) }));
}

// An estimate that Python has rounded comes as up to three texts: its value and its interval's ends.
const roundedCell = (text) => (text ? { number: Number(text), text } : null);
const roundedCells = (texts) => [0, 1, 2].map((i) => roundedCell(texts[i]));

function estimateText([value, low, high]) {
  return low === null ? textOf(value) : `${textOf(value)} (${textOf(low)} to ${textOf(high)})`;
}

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run these as formulas, even in quotes.
  const isFormula = /^(\s*[=+\-@]|[\t\r\n])/.test(value) && !/^-\d[\d.]*(e[-+]?\d+)?$/.test(value);
  return `"${isFormula ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

function saveCsv(title, { header, rows }) {
  const text = [header, ...rows].map((row) => row.map((cell) => csvCell(cell?.saved ?? valueOf(cell))).join(",") + "\r\n").join("");
  // Excel needs the byte-order mark to read UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  element("a", { href, download: `${fileName(title)}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Empty cells come last either way. Settings are text, and sort as numbers if they are.
function sorted(id, table) {
  const { column, sign } = STATE.sorts[id] ?? {}, index = table.header.indexOf(column);
  if (index < 0) return table;
  const compare = (a, b) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (Number.isNaN(a - b) ? COLLATOR.compare(a, b) : a - b);
  };
  return { ...table, rows: [...table.rows].sort((a, b) => compare(valueOf(a[index]), valueOf(b[index]))) };
}

const isLong = (text) => text?.length > 20;
const breakable = (text) => text.split(JOINTS).flatMap((piece) => [piece, element("wbr")]);

// A row opens in place, so that text which the reader has selected stays selected.
function openingRow(line, { name, lines }) {
  const button = element("button", { name, ariaLabel: `Settings of ${name}` });
  const opened = element("tr", { className: "details" });
  const draw = () => {
    button.ariaExpanded = String(STATE.opened[name] === true);
    if (!STATE.opened[name]) return opened.remove();
    const list = element("ul", {}, ...lines().map((text) => element("li", {}, text)));
    opened.replaceChildren(element("td", { colSpan: line.cells.length }, list));
    line.after(opened);
  };
  line.cells[0].prepend(button);
  line.onclick = ({ target, detail: clicks }) => {
    // The second click of a double click selects a word, and takes back the first.
    const toggles = target === button || clicks === 2 || (clicks < 2 && getSelection().isCollapsed);
    if (toggles) changeEntry("opened", name, !STATE.opened[name], [draw]);
  };
  draw();
}

// A table has a `header` and `rows`, and may have:
//   onlySaved     the columns that its card's title or note gives, and only a CSV file needs
//   details(row)  the `name` of a row that opens, and a function for the `lines` that it then shows
function drawTable(id, holder, table) {
  const { header, rows, details, onlySaved = [] } = sorted(id, table), limit = STATE.limits[id] ?? ROWS_AT_A_TIME;
  const choose = (choice, key, value) => changeEntry(choice, key, value, [() => drawTable(id, holder, table)]);
  const has = (i, isSuch) => rows.some((row) => isSuch(valueOf(row[i])));
  const columns = header
    .map((name, i) => ({ name, i, className: has(i, Number.isFinite) ? "number" : isLong(name) || has(i, isLong) ? "long" : "" }))
    .filter(({ name }) => !onlySaved.includes(name));
  const heading = ({ name, className }) => {
    const sign = STATE.sorts[id]?.column === name ? STATE.sorts[id].sign : 0;
    const button = element("button", { name, onclick: () => choose("sorts", id, { column: name, sign: -sign || 1 }) }, ...breakable(name));
    const ariaSort = ["descending", "none", "ascending"][sign + 1];
    return element("th", { scope: "col", className, ariaSort }, button);
  };
  const body = element("tbody");
  for (const row of rows.slice(0, limit)) {
    const line = body.insertRow();
    for (const { name, i, className } of columns) {
      const text = textOf(row[i]), kind = isLong(text) ? "long" : className.replace("long", "");
      line.appendChild(element("td", { className: kind }, ...(isLong(text) ? breakable(text) : [text]))).dataset.column = name;
    }
    if (details) openingRow(line, details(row));
  }
  const drawn = element("table", {}, element("thead", {}, element("tr", {}, ...columns.map(heading))), body);
  const onclick = () => choose("limits", id, 4 * limit);
  const more = rows.length > limit ? [element("button", { name: "more", onclick }, `Show more of ${counted(rows.length, "row")}`)] : [];
  const focused = holder.contains(document.activeElement) && document.activeElement.name;
  holder.replaceChildren(drawn, ...more);
  // The edge of a table that scrolled sideways would cut a number, which then reads as another.
  drawn.classList.toggle("stacked", holder.scrollWidth > holder.clientWidth);
  if (focused) ([...holder.querySelectorAll("button")].find((button) => button.name === focused) ?? holder).focus({ preventScroll: true });
}

function showTable(id, title, table, note = "") {
  const { plot, values } = fillCard(id, note, { CSV: () => saveCsv(title, sorted(id, table)) });
  [plot.hidden, values.hidden] = [true, false];
  drawTable(id, values, table);
}
