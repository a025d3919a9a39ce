// The data, and the reader's choices. Every part of the page is drawn from these two alone.

const DATA = {};
const GROUPS = new Map();
const STATE = {
  task: null, axis: "env_steps", seeds: false, human: false, metric: null,
  shown: [], turnedOff: [], hiddenRungs: {}, pooled: null, champion: null, filter: "", everyRun: false,
  zooms: {}, tables: {}, sorts: {}, limits: {}, opened: {},
};
// Each section adds the function that draws it, and what its controls change in STATE.
const SECTIONS = [];
const CONTROLS = {};

const byId = (id) => document.getElementById(id);
const isShown = (row) => GROUPS.get(row.group).isShown;
const chosenTask = () => DATA.tasks.find((task) => task.name === STATE.task);
const returnName = (task) => DATA.cells.find((cell) => cell.task === task).returnName;
const sentences = (...parts) => parts.filter(Boolean).join(" ");
const counted = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;

async function loadData() {
  const packed = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const text = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  Object.assign(DATA, await new Response(text).json());
  DATA.groups.forEach((label, index) => GROUPS.set(label, { label, index }));
}

// The browser keeps the choices over a reload and Back. By then the report may have been made anew.
function restoreState() {
  const first = { task: DATA.tasks[0].name, shown: DATA.leaders, pooled: DATA.pooled };
  const { groups, choices } = history.state ?? {};
  Object.assign(STATE, first, choices);
  if (groups?.join() !== DATA.groups.join()) Object.assign(STATE, { shown: first.shown, turnedOff: [] });
  if (!chosenTask()) STATE.task = first.task;
}

function change(choices, sections = SECTIONS) {
  Object.assign(STATE, choices);
  const shown = new Set(STATE.shown);
  GROUPS.forEach((group) => { group.isShown = shown.has(group.label); });
  sections.forEach((draw) => draw());
  history.replaceState({ groups: DATA.groups, choices: STATE }, "");
}

// In a crowded report, more groups are hidden than the reader has turned off.
function showGroups(labels, isOn) {
  const withThem = (list, has) => [...list.filter((label) => !labels.includes(label)), ...(has ? labels : [])];
  change({ shown: withThem(STATE.shown, isOn), turnedOff: withThem(STATE.turnedOff, !isOn) });
}

// Changes one entry of a choice that has several, such as the zoom of one axis.
function changeEntry(choice, key, value, sections = SECTIONS) {
  change({ [choice]: { ...STATE[choice], [key]: value } }, sections);
}

// Fills a menu, and returns its choice: the wanted one if it is on offer.
function offer(id, values, wanted, fallback = values[0], names = values) {
  const menu = byId(id);
  if (JSON.stringify([...menu.options].map((option) => option.value)) !== JSON.stringify(values)) {
    menu.replaceChildren(...values.map((value, i) => new Option(names[i], value)));
  }
  menu.value = values.includes(wanted) ? wanted : fallback;
  menu.hidden = !values.length;
  return menu.value;
}
