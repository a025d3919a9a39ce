// The card around each figure and table. A name enters the page only as a text node.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A button that shows or hides whatever has its colour.
function chip({ label, index }, onclick) {
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = colour(index);
  return element("button", { value: label, title: "Show or hide", onclick }, swatch, label);
}

// Plotly would take a swipe for a zoom, and keep the page from scrolling. A tap points, as a mouse does.
function followTouches(plot) {
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  plot.addEventListener("touchend", (event) => {
    if (!event.cancelable) return; // It has scrolled.
    const [{ clientX, clientY }] = event.changedTouches;
    event.preventDefault();
    event.target.dispatchEvent(new MouseEvent("mousemove", { clientX, clientY, bubbles: true }));
  });
}

// Gives a card its note and buttons, and returns its elements for a plot and for a table.
function fillCard(id, note, actions) {
  const card = byId(id);
  if (!card.querySelector(".downloads")) {
    const titles = { Table: "Show the values as a table", SVG: "Save as SVG", PNG: "Save as PNG", CSV: "Save as CSV" };
    const buttons = Object.entries(titles).map(([name, title]) => element("button", { name, title }, name));
    card.firstElementChild.append(element("span", { className: "downloads" }, ...buttons));
    const values = element("div", { className: "values", tabIndex: 0, role: "region", ariaLabel: `Table of ${id}` });
    const plot = element("div", { className: "plot" }, element("div"));
    followTouches(plot);
    card.append(plot, values, element("p", { className: "note" }));
  }
  for (const button of card.querySelectorAll(".downloads button")) {
    Object.assign(button, { onclick: actions[button.name], hidden: !actions[button.name] });
  }
  card.querySelector(".note").textContent = note;
  const [plot, values] = card.querySelectorAll(".plot, .values");
  return { plot, values };
}

function showNothing(id, reason) {
  const { plot, values } = fillCard(id, reason, {});
  Plotly.purge(plot.firstChild);
  values.replaceChildren();
  plot.hidden = values.hidden = true;
}

function fileName(title) {
  return title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 120).replace(/^-|-$/g, "").toLowerCase();
}

function intervalNote(lacking, total) {
  const tooFew = `too few seeds for an interval, which needs ${DATA.minSeeds}`;
  if (!lacking) return "";
  return lacking === total ? ` There are ${tooFew}.` : ` ${lacking} of ${total} have ${tooFew}.`;
}
