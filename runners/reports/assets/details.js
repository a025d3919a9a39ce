// The settings that differ, and the runs with all of theirs.

const MOST_WORDS_IN_A_VALUE = 12;

function detailsOf(name) {
  const settings = DATA.settings[name].map(([setting, value]) => `${setting} = ${value}`);
  return settings.length ? [`Folder: ${name}`, ...settings] : [`File: ${name}`, "A published baseline has no settings."];
}

function drawSettings() {
  const { name, settings } = chosenTask(), title = `Settings that differ on ${name}`;
  byId("settings").querySelector("h3").textContent = title;
  const labels = Object.keys(settings[0]?.values ?? {}).filter((group) => isShown({ group }));
  const differing = settings.filter(({ values }) => new Set(labels.map((label) => values[label])).size > 1);
  if (!differing.length) return showNothing("settings", "No setting differs among the runs that are shown.");
  if (differing.length > labels.length) {
    const rows = differing.map(({ setting, values }) => [setting, ...labels.map((label) => values[label])]);
    return showTable("settings", title, { header: ["setting", ...labels], rows });
  }
  const rows = labels.map((label) => [label, ...differing.map(({ values }) => values[label])]);
  showTable("settings", title, { header: ["group", ...differing.map(({ setting }) => setting)], rows });
}

const bare = (value) => String(value ?? "").toLowerCase().replace(/[\s'"]/g, "").replaceAll("\\", "/");
const isEqual = (a, b) => a === b || (a !== "" && b !== "" && Number(a) === Number(b));

// Returns the tests of a run that bare text may stand for as a whole: a status, a column's or a
// setting's value, or a folder, which may be given from further up, or by a file in it.
function wholeReadings(text) {
  const [, name, value] = text.match(/^(.+?)=(.+)$/) ?? [], path = `/${text.replace(/^(\.?\/)+|\/+$/g, "")}/`;
  const ends = [...path.matchAll(/\/(?=.)/g)].map(({ index }) => path.slice(index));
  const folderOf = (run) => `/${bare(run.run)}/`;
  const hasCell = (run) => Object.hasOwn(run, name) && [run[name], textOf(run[name])].some((own) => isEqual(bare(own), value));
  const hasSetting = (run) => DATA.settings[run.run].some(([own, held]) => own.toLowerCase().endsWith(name) && isEqual(bare(held), value));
  const isUnder = (run) => ends.some((end) => folderOf(run).startsWith(end) || end.startsWith(folderOf(run)));
  return [
    (run) => bare(run.status) === text,
    ...(name ? [hasCell, hasSetting] : []),
    ...(text.includes("/") ? [(run) => folderOf(run).includes(path), isUnder] : []),
  ];
}

// Any other word is part of a cell, or of the cell that it names. But gamma=0.9 is no part of gamma=0.99.
function partReading(word) {
  const [, name, value] = word.match(/^(.+?)=(.+)$/) ?? [];
  if (typeof DATA.runs[0][name] === "string") return (run) => bare(run[name]).includes(value);
  const has = (cell) => cell.split(word).slice(1).some((rest) => !name || !/^(\.?\d|e-?\d)/.test(rest));
  return (run) => Object.values(run).some((cell) => has(String(cell ?? "").toLowerCase()));
}

// Values and paths may hold spaces, so each test takes as many words as name something together.
function filterTests(filter) {
  const words = filter.toLowerCase().replace(/\s*=\s*/g, "=").split(/\s+/).filter(Boolean), tests = [];
  const phrase = (count) => bare(words.slice(0, count).join("")).replace(/,$/, "");
  while (words.length) {
    let count = Math.min(words.length, MOST_WORDS_IN_A_VALUE), test;
    while (!(test = wholeReadings(phrase(count)).find((own) => DATA.runs.some(own))) && count > 1) count--;
    tests.push(test ?? partReading(phrase(1)));
    words.splice(0, count);
  }
  return tests;
}

function drawRuns() {
  const header = Object.keys(DATA.runs[0]).filter((key) => DATA.runs.some((run) => run[key] !== null));
  const tests = filterTests(STATE.filter), isOfAll = STATE.everyRun || tests.length > 0;
  const isOfOneTask = !isOfAll && !pooledComparison();
  const isChosen = (run) => isOfAll || (isShown(run) && (!isOfOneTask || run.task === STATE.task));
  const runs = DATA.runs.filter((run) => isChosen(run) && tests.every((test) => test(run)));
  const rows = runs.map((run) => header.map((key) => (key === "seed" ? seedCell(run.seed) : run[key])));
  const details = (row, name = row[header.indexOf("run")]) => ({ name, lines: () => detailsOf(name) });
  const count = `${runs.length.toLocaleString("en-US")} of ${counted(DATA.runs.length, "run")}.`;
  const note = sentences(count, tests.length && "A filter looks in all groups and tasks.", "A row opens its settings, and a heading sorts.");
  showTable("runs", isOfOneTask ? `Runs on ${STATE.task}` : "Runs", { header, rows, details }, note);
}

SECTIONS.push(() => {
  byId("filter").value = STATE.filter;
  byId("everyRun").checked = STATE.everyRun;
  drawSettings();
  drawRuns();
});

Object.assign(CONTROLS, {
  filter: (filter) => change({ filter }, [drawRuns]),
  everyRun: (everyRun) => change({ everyRun }, [drawRuns]),
});
