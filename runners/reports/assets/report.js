// The page's header, and its start.

const groupButton = (group) => chip(group, () => showGroups([group.label], !group.isShown));

function drawGroups() {
  for (const button of byId("groups").querySelectorAll("[value]")) button.ariaPressed = String(isShown({ group: button.value }));
}

function describeRuns(isCrowded) {
  const statuses = new Map();
  for (const { status } of DATA.runs) statuses.set(status, 1 + (statuses.get(status) ?? 0));
  statuses.delete("complete");
  return [
    `${counted(DATA.runs.length, "run")} in ${counted(GROUPS.size, "group")} on ${counted(DATA.tasks.length, "task")}`,
    ...[...statuses].map(([status, count]) => `${status}: ${count.toLocaleString("en-US")}`),
    isCrowded && `only ${DATA.leaders.length} groups are shown at first`,
  ].filter(Boolean).join(" · ");
}

function fillHeader() {
  const isCrowded = GROUPS.size > DATA.leaders.length;
  const showing = (name, isOn) => element("button", { onclick: () => showGroups(DATA.groups, isOn) }, name);
  byId("summary").textContent = describeRuns(isCrowded);
  byId("groups").classList.toggle("crowded", isCrowded);
  byId("groups").append(...(isCrowded ? [showing("All", true), showing("None", false)] : []));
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
