import csv
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

from runners.report import report, table
from runners.reports.inputs import Inputs
from runners.reports.logged_run import LogColumns, LoggedRun
from runners.reports.study import Study
from tests.runners.reports.sweeps import dqn, write_run, write_seeds, write_two_agents

NAMES = ["=a_b 5% $x$ \\input{y}", "[1] & #2 | <b> ~^ *c* --d", "*Q(λ), 'é' \"`e`\""]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_two_agents(tmp_path_factory.mktemp("sweep"))


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd_names")
    for index, name in enumerate(NAMES):
        for task in range(1 + 8 * bool(index)):
            own = {"agent": dqn(name), "task": f"=My_Task%{task}-v0"}
            write_seeds(folder / f"{index}_{task}", [-index, -2.5 * index, 1], **own)
    return folder


def text_of(inputs, file, **options):
    return report(inputs, file, **options).read_text("utf-8-sig")


def test_each_format_has_groups_by_tasks_with_the_clear_best_marked(sweep, tmp_path):
    markdown = text_of(sweep, tmp_path / "a.md")
    assert re.sub(r" \[.*?\]", "", markdown).splitlines()[:4] == [
        "| Group | A-v0 | B-v0 | C-v0 | All tasks |",
        "| :-- | --: | --: | --: | --: |",
        "| DQNAgent | 117 | **-83** | 67 | 0.43 |",
        "| PPOAgent | **417** | -283 | 72 | 0.49 |",
    ]
    best = next(row for row in table(sweep, "scores") if row["tasks"] == "A-v0")
    low, high = (str(round(best[end])) for end in ("low", "high"))
    assert f"| PPOAgent | **417** [{low}, {high}] |" in markdown
    latex = text_of(sweep, tmp_path / "a.tex")
    assert rf"PPOAgent & $\mathbf{{417}}$ {{\scriptsize $[{low}, {high}]$}} & $-283$ {{" in latex
    assert latex.count("mathbf") == 2
    _, ppo = csv.DictReader(text_of(sweep, tmp_path / "a.csv").splitlines())
    cells = [ppo[f"A-v0{part}"] for part in ("", " low", " high", " best", " rank", " runs")]
    assert cells == ["417", low, high, "yes", "1", "4"] and not ppo["C-v0 best"]


@pytest.mark.parametrize(
    ("scores", "is_bold"),
    [
        ([(9, 9.1, 9.2), (2, 2.1, 2.2), (0,)], True),
        ([(9, 9.1, 9.2), (2, 2.1, 2.2), (-9, 1, 9)], False),
        ([(9, 9.1, 9.2), (2, 2.1)], False),
        ([(9, 9.1), (2, 2.1, 2.2)], False),
        ([(9, 9.1, 9.2)], False),
        ([(1, 1, 1), (0, 1) * 15], False),
    ],
)
def test_the_best_must_be_clear(scores, is_bold, tmp_path):
    for index, own in enumerate(scores):
        write_seeds(tmp_path / str(index), own, agent=dqn(f"Agent{index}"))
    assert ("**" in text_of(tmp_path, tmp_path / "a.md")) == is_bold


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5), (3, 20)])
@pytest.mark.parametrize("peak", [0, 30], ids=["normal", "two peaks"])
def test_one_of_two_equal_groups_is_seldom_bold(seeds, peak):
    rng, trials = np.random.default_rng(0), 400

    def run(agent, seed):
        score = rng.normal() + peak * rng.integers(2)
        log = LogColumns.of([{"env_steps": 1, "eval_return": score}])
        return LoggedRun("run", "task", agent, log, seed=seed)

    def has_bold():
        runs = [run(agent, seed) for agent, n in zip("AB", seeds, strict=True) for seed in range(n)]
        return Study.of(Inputs(runs)).on_each_task()[0].clear_best() is not None

    assert sum(has_bold() for _ in range(trials)) < 0.05 * trials


def test_another_metric_is_scored_and_a_loss_has_no_best(tmp_path):
    for name, loss in (("A", "0.25"), ("B", "8")):
        write_seeds(tmp_path / name, [1, 2, 3], agent=dqn(name), task="Pong")
        for log in (tmp_path / name).rglob("metrics.jsonl"):
            log.write_text(log.read_text().replace('"loss": 0.5', f'"loss": {loss}'))
    text = text_of(tmp_path, tmp_path / "a.md", metric="loss")
    assert "| A | 0.25 [0.25, 0.25] |\n| B | 8 [8, 8] |" in text and "loss at step 300" in text


def test_a_flag_renames_the_group_whose_whole_label_it_starts_with(tmp_path):
    for rate in (1, 10):
        write_run(tmp_path / str(rate), agent=dqn(learning_rate=rate))
    flags = ["Adam.learning_rate=10=lr=10", "Adam.learning_rate=1 = slow"]
    assert "| slow | 1 |\n| lr=10 | 1 |" in text_of(tmp_path, tmp_path / "a.md", rename=flags)


def test_names_stay_text_in_csv_and_markdown(odd_names, tmp_path):
    header, *rows = csv.reader(text_of(odd_names, tmp_path / "a.csv").splitlines())
    assert [row[0] for row in rows] == [f"'{NAMES[0]}", *NAMES[1:]]
    assert header[1] == "'=My_Task%0-v0"

    markdown = pytest.importorskip("markdown_it").MarkdownIt("js-default")
    cells = [own.children for own in markdown.parse(text_of(odd_names, tmp_path / "a.md"))]
    texts = [cell[0].content for cell in cells if cell and len(cell) == 1]
    assert {*NAMES, "=My_Task%0-v0"} <= set(texts)


def test_names_are_escaped_for_latex(odd_names, tmp_path):
    latex = text_of(odd_names, tmp_path / "a.tex")
    assert r"=a\_b 5\% \$x\$ \textbackslash{}input\{y\} & " in latex
    assert r"{[}1{]} \& \#2 " in latex and r"{*}Q($\lambda$)" in latex


def test_a_table_taller_than_a_page_is_told_and_shorter_names_mend_it(tmp_path, capsys):
    names = {f"{'Long' * 20}{index}": str(index) for index in range(12)}
    for name, task in itertools.product(names, range(5)):
        write_run(tmp_path / name / str(task), agent=dqn(name), task=f"Task{task}-v0")
    report(tmp_path, tmp_path / "a.tex")
    assert "the LaTeX table has 70 rows" in capsys.readouterr().err
    report(tmp_path, tmp_path / "a.tex", rename=names)
    assert "the LaTeX table" not in capsys.readouterr().err


def test_the_table_compiles_with_latex(sweep, odd_names, tmp_path):
    def has(*command):
        return shutil.which(command[0]) and not subprocess.run(command, **quiet).returncode

    quiet = {"cwd": tmp_path, "capture_output": True, "text": True}
    if not (has("kpsewhich", "booktabs.sty") and has("pdftotext", "-v")):
        pytest.skip("LaTeX with booktabs, or pdftotext, is not installed.")
    report(sweep, tmp_path / "plain.tex")
    report(odd_names, tmp_path / "odd.tex")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article} \usepackage{booktabs} \setlength{\textwidth}{6.75in}"
        r"\begin{document} \noindent\input{plain}\par \noindent\input{odd} \end{document}"
    )
    result = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], **quiet)
    assert result.returncode == 0 and "Overfull" not in result.stdout, result.stdout
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], **quiet).stdout
    for part in ("PPOAgent", "417", "5% $x$ \\input{y}", "[1] & #2 | <b>", "*c* --d", "*Q(λ)"):
        assert part in text
