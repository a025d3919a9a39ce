// Tables that sort, and CSV files. A cell is text, a number, null, or a { number, text }.

const ROWS_AT_A_TIME = 300;
const COLLATOR = new Intl.Collator("en", { numeric: true });

const valueOf = (cell) => cell?.number ?? cell;
const textOf = (cell) => cell?.text ?? (typeof cell === "number" ? formatNumber(cell) : cell ?? "–");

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
  const text = [header, ...rows].map((row) => row.map(valueOf).map(csvCell).join(",") + "\r\n").join("");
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

// With `details`, a row opens to show the lines that details.of(row) returns.
function drawTable(id, holder, table) {
  const { header, rows, details } = sorted(id, table), limit = STATE.limits[id] ?? ROWS_AT_A_TIME;
  const choose = (choice, key, value) => changeEntry(choice, key, value, [() => drawTable(id, holder, table)]);
  const has = (i, isSuch) => rows.some((row) => isSuch(valueOf(row[i])));
  const isLong = (text) => text?.length > 20;
  const classes = header.map((name, i) =>
    (has(i, Number.isFinite) ? "number" : isLong(name) || has(i, isLong) ? "long" : ""));
  const heading = (column, i) => {
    const sign = STATE.sorts[id]?.column === column ? STATE.sorts[id].sign : 0;
    const button = element("button", { name: column, onclick: () => choose("sorts", id, { column, sign: -sign || 1 }) }, column);
    const ariaSort = ["descending", "none", "ascending"][sign + 1];
    return element("th", { scope: "col", className: classes[i], ariaSort }, button);
  };
  const lines = (row) => {
    const line = element("tr", {}, ...row.map((cell, i) => element("td", { className: classes[i] }, textOf(cell))));
    if (!details) return [line];
    const name = details.key(row), isOpen = STATE.opened[name] === true;
    line.firstChild.replaceChildren(element("button", { name, ariaExpanded: String(isOpen) }, textOf(row[0])));
    line.onclick = () => choose("opened", name, !isOpen);
    if (!isOpen) return [line];
    const list = element("ul", {}, ...details.of(row).map((text) => element("li", {}, text)));
    return [line, element("tr", { className: "details" }, element("td", { colSpan: row.length }, list))];
  };
  const head = element("thead", {}, element("tr", {}, ...header.map(heading)));
  const body = element("tbody", {}, ...rows.slice(0, limit).flatMap(lines));
  const onclick = () => choose("limits", id, 4 * limit);
  const more = rows.length > limit ? [element("button", { name: "more", onclick }, `Show more of ${counted(rows.length, "row")}`)] : [];
  const focused = holder.contains(document.activeElement) && document.activeElement.name;
  holder.replaceChildren(element("table", {}, head, body), ...more);
  if (focused) ([...holder.querySelectorAll("button")].find((button) => button.name === focused) ?? holder).focus({ preventScroll: true });
}

function showTable(id, title, table, note = "") {
  const { plot, values } = fillCard(id, note, { CSV: () => saveCsv(title, sorted(id, table)) });
  [plot.hidden, values.hidden] = [true, false];
  drawTable(id, values, table);
}
