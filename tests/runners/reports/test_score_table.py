import csv
import itertools
import shutil
import subprocess

import pytest

from runners.report import report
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
    assert text_of(sweep, tmp_path / "a.md").splitlines()[:4] == [
        "| Group | A-v0 | B-v0 | C-v0 | All tasks |",
        "| :-- | --: | --: | --: | --: |",
        "| DQNAgent | 117 [100, 143] | **-83** [-100, -57] | 67 [50, 93] | 0.43 [0.24, 0.63] |",
        "| PPOAgent | **417** [400, 443] | -283 [-300, -257] | 72 [55, 98] | 0.49 [0.31, 0.69] |",
    ]
    latex = text_of(sweep, tmp_path / "a.tex")
    assert r"PPOAgent & $\mathbf{417}$ {\scriptsize $[400, 443]$} & $-283$ {" in latex
    assert latex.count("mathbf") == 2
    _, ppo = csv.DictReader(text_of(sweep, tmp_path / "a.csv").splitlines())
    cells = [ppo[f"A-v0{part}"] for part in ("", " low", " high", " best")]
    assert cells == ["417", "400", "443", "yes"] and not ppo["C-v0 best"]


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
