// The final scores: across tasks, or on the task of the curves.

const isHuman = (comparison) => comparison.unit.startsWith("human");
const scopeOf = ({ tasks }) => (tasks.length > 1 ? counted(tasks.length, "task") : tasks[0]);
const unitOf = ({ unit, tasks }) => (unit === "return" ? returnName(tasks[0]) : unit);
const pooledComparison = () => DATA.comparisons.find((own) => own.key === STATE.pooled);

function chosenComparison() {
  const wantsHuman = STATE.human && Boolean(chosenTask().human);
  const isOfTask = (own) => own.tasks.length === 1 && own.tasks[0] === STATE.task && isHuman(own) === wantsHuman;
  return pooledComparison() ?? DATA.comparisons.find(isOfTask);
}

const shownRanking = ({ ranking }) => ranking.filter(isShown).map((row) => ({ ...row, cells: roundedCells(row.texts) }));

function scoreNote(comparison, start, lacking, total) {
  const short = shownRanking(comparison).filter((row) => row.runs.includes("of")).map((row) => `${row.group}: ${row.runs}`);
  const runs = short.length && `Runs with a score of their own: ${short.join("; ")}. One that diverged counts as the worst.`;
  return sentences(`${start}${lacking < total ? ", with its 95% interval" : ""}.${intervalNote(lacking, total)}`, comparison.basis, runs);
}

// A saved table says what its scores are. Each of its rows has a group in the column of that name.
function scoreTable({ tasks, unit, basis, ranking }, header, rows) {
  const runs = new Map(ranking.map((row) => [row.group, row.runs])), group = header.indexOf("group");
  const about = (row) => ({ runs: runs.get(row[group]), task: tasks.join(", "), unit, basis });
  const onlySaved = ["runs", "task", "unit", "basis"].filter((name) => !header.includes(name));
  return { header: [...header, ...onlySaved], rows: rows.map((row) => [...row, ...onlySaved.map((name) => about(row)[name])]), onlySaved };
}

function intervalsOf(comparison, rows, { title, column, axisTitle, note }) {
  const inView = ({ xaxis }) => rows.filter((row) => meets(xaxis, ...row.estimate));
  return {
    title,
    note: scoreNote(comparison, note, rows.filter((row) => row.estimate[1] === null).length, rows.length),
    zooms: { xaxis: { key: `${column} of ${comparison.key}` } },
    table: (view) => scoreTable(comparison, ["group", column, "low", "high"], inView(view).map((row) => [row.group, ...row.cells])),
    draw: (width) => intervalFigure(rows, axisTitle, width),
  };
}

function drawMeans(comparison) {
  const unit = unitOf(comparison), title = `IQM of the ${unit.toLowerCase()} on ${scopeOf(comparison)}`;
  const words = { title, column: "iqm", axisTitle: unit, note: "The mean of the middle half of the runs" };
  showFigure("iqm", intervalsOf(comparison, shownRanking(comparison), words));
}

function drawImprovement(comparison) {
  const { ranking, improvements } = comparison, labels = ranking.filter(isShown).map((row) => row.group);
  const champion = offer("champion", labels.length > 1 ? labels : [], STATE.champion);
  if (labels.length < 2) return showNothing("improvement", "This needs two groups.");
  const own = ranking.findIndex((row) => row.group === champion);
  const reversed = ([value, low, high]) => [value, high, low].map((p) => (p === null ? null : +(1 - p).toFixed(5)));
  const rows = improvements
    .filter(([first, second]) => first === own || second === own)
    .map(([first, second, estimate]) => (first === own ? [second, estimate] : [first, reversed(estimate)]))
    .sort(([a], [b]) => a - b)
    .map(([rival, estimate]) => ({ group: ranking[rival].group, estimate, cells: estimateCells(estimate) }))
    .filter(isShown);
  const limit = `Of so many groups, this one is compared only with the best ${DATA.leaders.length}.`;
  if (!rows.length) return showNothing("improvement", limit);
  const figure = intervalsOf(comparison, rows, {
    title: `Probability of improvement on ${scopeOf(comparison)} of ${champion}`,
    column: `P(${champion} is better)`,
    axisTitle: "probability",
    note: `The chance that a run of ${champion} beats a run of each other group`,
  });
  const draw = (width) => {
    const { traces, layout } = figure.draw(width);
    const even = { type: "line", x0: 0.5, x1: 0.5, y0: 0, y1: 1, yref: "paper", line: { width: 1, dash: "dash", color: "#626b7d" } };
    return { traces, layout: { ...layout, shapes: [even], xaxis: { ...layout.xaxis, range: [-0.05, 1.05] } } };
  };
  showFigure("improvement", { ...figure, draw, hint: rows.length < labels.length - 1 && limit });
}

function drawProfiles(comparison) {
  const { profiles, key } = comparison, unit = unitOf(comparison), shown = profiles.filter(isShown);
  const height = Math.min(420, Math.max(260, 60 + 27 * shown.length));
  const traces = () => [
    ...shown.flatMap((line) => bandTraces(GROUPS.get(line.group), line, "hv")),
    ...shown.map((line) => lineTrace(GROUPS.get(line.group), line.x, line.value, { shape: "hv" })),
  ];
  const rowsOf = (line, view) => pointsInView(line, view, "hv").map((i) => [line.group, line.x[i], ...pointOf(line, i)]);
  showFigure("profiles", {
    title: `Performance profile of the ${unit.toLowerCase()} on ${scopeOf(comparison)}`,
    note: scoreNote(comparison, "The share of runs above each score", shown.filter((line) => line.low[0] === null).length, shown.length),
    legend: shown.map((line) => GROUPS.get(line.group)),
    zooms: { xaxis: { key: `threshold of ${key}` }, yaxis: { key: `share of ${key}` } },
    table: (view) => scoreTable(comparison, ["group", unit, "share_above", "low", "high"], shown.flatMap((line) => rowsOf(line, view))),
    draw: (width) => ({
      traces: traces(),
      layout: { xaxis: axis(unit, width - 100), yaxis: axis("share of runs above", height, { range: [-0.03, 1.03] }), height },
    }),
  });
}

function drawRanking(comparison) {
  const shown = shownRanking(comparison), rows = shown.map((row) => [countCell(row.rank), row.group, ...row.cells, countCell(row.runs)]);
  const ties = shown.some((row) => row.rank.startsWith("=")) && "Ties are marked with =, and ordered by the mean.";
  const short = shown.some((row) => row.runs.includes("of")) && "A run that diverged counts as the worst.";
  const note = sentences(comparison.basis, ties, short, shown.length < comparison.ranking.length && "A rank counts the hidden groups too.");
  const table = scoreTable(comparison, ["rank", "group", "IQM", "low", "high", "runs"], rows);
  showTable("scores", `Ranking by the ${unitOf(comparison).toLowerCase()} on ${scopeOf(comparison)}`, table, note);
}

function describeScope({ tasks, ranking }) {
  const absent = GROUPS.size - ranking.length;
  return [tasks.length > 1 && `${tasks.join(", ")}.`, absent && `Left out for lack of scores: ${counted(absent, "group")}.`];
}

SECTIONS.push(() => {
  const comparison = chosenComparison(), every = DATA.comparisons;
  byId("final").hidden = !every.length;
  offer("comparison", every.map((own) => own.key), comparison?.key, "", every.map((own) => `${scopeOf(own)}: ${own.unit}`));
  byId("scope").textContent = comparison ? describeScope(comparison).filter(Boolean).join(" ") : "";
  if (comparison?.ranking.some(isShown)) {
    for (const draw of [drawMeans, drawProfiles, drawImprovement, drawRanking]) draw(comparison);
  } else {
    offer("champion", []);
    for (const id of ["iqm", "profiles", "improvement", "scores"]) showNothing(id, "No group that is shown has scores here.");
  }
});

Object.assign(CONTROLS, {
  champion: (champion) => change({ champion }, [() => drawImprovement(chosenComparison())]),
  comparison: (key) => {
    const own = DATA.comparisons.find((comparison) => comparison.key === key);
    change(own.tasks.length > 1 ? { pooled: key } : { pooled: null, task: own.tasks[0], human: isHuman(own) });
  },
});
