from docs import make_operators


def test_the_page_has_the_current_tables():
    written = make_operators.PAGE.read_text(encoding="utf-8")
    assert written == make_operators.page(), "Run python -m docs.make_operators"
