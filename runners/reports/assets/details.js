// The settings that differ, and the runs with all of theirs.

const settingsOf = (run) => DATA.settings[run].map(([name, value]) => `${name} = ${value}`);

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

// A word matches part of a cell. NAME=VALUE matches a setting whose name ends so, with that value.
function matches(run, word) {
  const [, name, value] = word.match(/^(.*?)=(.+)$/) ?? [];
  if (!value) return Object.values(run).some((cell) => String(cell ?? "").toLowerCase().includes(word));
  const bare = (text) => text.toLowerCase().replace(/[\s'"]/g, "");
  const isEqual = (own) => bare(own) === bare(value) || Number(own) === Number(value);
  const hasIt = DATA.settings[run.run].some(([own, text]) => own.toLowerCase().endsWith(name) && isEqual(text));
  return hasIt || run.group.toLowerCase().split(", ").includes(word);
}

function drawRuns() {
  const header = Object.keys(DATA.runs[0]).filter((key) => DATA.runs.some((run) => run[key] !== null));
  const isOfOneTask = !STATE.everyRun && !pooledComparison();
  const isChosen = (run) => STATE.everyRun || (isShown(run) && (!isOfOneTask || run.task === STATE.task));
  const words = STATE.filter.toLowerCase().replace(/\s*=\s*/g, "=").replace(/,\s+(?=[\d.-])/g, ",").split(/,?\s+/).filter(Boolean);
  const runs = DATA.runs.filter((run) => isChosen(run) && words.every((word) => matches(run, word)));
  const cell = (run, key) => (key === "seed" && run.seed !== null ? { number: run.seed, text: String(run.seed) } : run[key]);
  const key = (row) => row[header.indexOf("run")];
  const details = { key, of: (row) => (DATA.settings[key(row)].length ? settingsOf(key(row)) : ["A published baseline has no settings."]) };
  const table = { header, rows: runs.map((run) => header.map((column) => cell(run, column))), details };
  const note = `${runs.length.toLocaleString("en-US")} of ${counted(DATA.runs.length, "run")}. A row opens its settings, and a heading sorts.`;
  showTable("runs", isOfOneTask ? `Runs on ${STATE.task}` : "Runs", table, note);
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
