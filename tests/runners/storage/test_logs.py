from tests import support


def test_deleting_an_early_line_repeats_no_later_one(tmp_path, capsys):
    support.train(tmp_path, *support.TINY_DQN)
    file = tmp_path / "metrics.jsonl"
    file.write_text(file.read_text().partition("\n")[2])

    support.train(tmp_path, *support.TINY_DQN, "Runner.num_iterations = 3")

    assert [line["iteration"] for line in support.read_log(tmp_path)] == [1, 2]
    assert "has lost lines" in capsys.readouterr().err
