import pytest

DEEP = "[" * 5000 + "]" * 5000


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (f"seed: {DEEP}", ["experiment=deep"]),
        ("seed: &a [*a]", ["experiment=deep"]),
        (f"seed: {DEEP}", ["job=check", "job.paths=conf"]),
        (f"seed: {DEEP}", ["--config-path", "conf/experiment", "--config-name", "deep"]),
        ("", [f"seed={DEEP}"]),
    ],
    ids=["experiment", "alias", "check", "root", "override"],
)
def test_endless_nesting_is_a_message(text, arguments, cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/deep.yaml").write_text(text)
    done = cli(*arguments)
    assert done.returncode == 1 and done.stderr.startswith("error: "), done.stderr[-500:]
    assert "nested" in done.stderr or "recursive" in done.stderr
