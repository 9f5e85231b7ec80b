from benchmarks import command

PAGE = "## A (`a`)\n\nText.\n\n| x |\n|---|\n| 1 |\n\n## B (`b`)\n\n| y |\n|---|\n| 2 |\n"


def test_a_table_replaces_its_own_section_alone(tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(PAGE)
    monkeypatch.setattr(command, "PAGE", page)
    command.write_table("a", command.print_table([["z"], ["3"]]))
    assert page.read_text() == PAGE.replace("x |\n|---|\n| 1", "z |\n|---|\n| 3")
