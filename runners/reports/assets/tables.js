// Cards, tables and CSV files. A name enters the page only as a text node.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function formatNumber(number) {
  const digits = Math.abs(number) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return number.toLocaleString("en-US", digits);
}

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run these as formulas, even in quotes.
  const isFormula = /^(\s*[=+\-@]|[\t\r\n])/.test(value) && !/^-\d[\d.]*(e[-+]?\d+)?$/.test(value);
  return `"${isFormula ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

function saveCsv(name, header, rows) {
  const text = [header, ...rows].map((row) => row.map(csvCell).join(",") + "\r\n").join("");
  // Excel needs the byte-order mark to read UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  element("a", { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Gives a figure its note and download buttons, and returns the element for its content.
function fillCard(id, note, downloads) {
  const card = byId(id);
  if (!card.querySelector(".content")) {
    card.firstElementChild.append(element("span", { className: "downloads" }));
    card.append(element("div", { className: "content" }), element("p", { className: "note" }));
  }
  const buttons = Object.entries(downloads).map(([format, onclick]) =>
    element("button", { name: format, title: `Save as ${format}`, onclick }, format));
  card.querySelector(".downloads").replaceChildren(...buttons);
  card.querySelector(".note").textContent = note;
  return card.querySelector(".content");
}

function showNothing(id, reason) {
  const content = fillCard(id, reason, {});
  content.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  content.replaceChildren();
}

function showTable(id, header, rows, note = "") {
  const classes = header.map((_, i) => (rows.some((row) => typeof row[i] === "number") ? "number" : ""));
  const text = (value) => (typeof value === "number" ? formatNumber(value) : value ?? "–");
  const line = (tag, row) =>
    element("tr", {}, ...row.map((value, i) => element(tag, { className: classes[i] }, text(value))));
  const head = element("thead", {}, line("th", header));
  const body = element("tbody", {}, ...rows.map((row) => line("td", row)));
  const content = fillCard(id, note, { CSV: () => saveCsv(id, header, rows) });
  content.replaceChildren(element("table", {}, head, body));
}
