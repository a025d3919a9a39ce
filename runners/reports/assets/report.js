// The page's header, and its start.

function groupButton(group) {
  const { label } = group;
  return chip(group, () => change({ shown: STATE.shown.includes(label) ? STATE.shown.filter((own) => own !== label) : [...STATE.shown, label] }));
}

function drawGroups() {
  for (const button of byId("groups").querySelectorAll("[value]")) button.ariaPressed = String(isShown({ group: button.value }));
}

function describeRuns(isCrowded) {
  const count = (isCounted) => DATA.runs.filter(isCounted).length;
  const short = count((run) => run.iterations < run.planned_iterations);
  const stale = count((run) => run.status === "stale score"), unscored = count((run) => run.score === null);
  return [
    `${counted(DATA.runs.length, "run")} in ${counted(GROUPS.size, "group")} on ${counted(DATA.tasks.length, "task")}`,
    short && `${short} unfinished or stopped early`,
    stale && `${stale} with a stale score`,
    unscored && `${unscored} with no score yet`,
    isCrowded && `the best ${DATA.leaders.length} groups are shown at first`,
  ].filter(Boolean).join(" · ");
}

function fillHeader() {
  const isCrowded = GROUPS.size > DATA.leaders.length;
  const showing = (name, shown) => element("button", { onclick: () => change({ shown }) }, name);
  byId("summary").textContent = describeRuns(isCrowded);
  byId("groups").classList.toggle("crowded", isCrowded);
  byId("groups").append(...(isCrowded ? [showing("All", DATA.groups), showing("None", [])] : []));
  byId("groups").append(...[...GROUPS.values()].map(groupButton));
  byId("cautions").append(...DATA.cautions.map((text) => element("li", {}, text)));
}

function connectControls() {
  for (const [id, choose] of Object.entries(CONTROLS)) {
    const control = byId(id), event = { submit: "click", search: "input" }[control.type] ?? "change";
    control.addEventListener(event, () => choose(control.type === "checkbox" ? control.checked : control.value));
  }
}

// Labels are wrapped to fit, so a new width needs new figures.
function followWidths() {
  const cards = [...document.querySelectorAll("figure")], measure = () => cards.map((card) => card.offsetWidth).join();
  let widths = measure(), timer;
  const observer = new ResizeObserver(() => {
    if (widths === measure()) return;
    widths = measure();
    clearTimeout(timer);
    timer = setTimeout(() => change({}), 100);
  });
  cards.forEach((card) => observer.observe(card));
}

SECTIONS.push(drawGroups);

const READY = loadData().then(() => {
  restoreState();
  fillHeader();
  connectControls();
  followWidths();
  change({});
  document.body.ariaBusy = "false";
});
