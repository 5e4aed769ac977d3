from lab.wording import counted


def test_words_agree_with_their_count():
    assert [counted(n, "record") for n in (0, 1, 1200)] == ["0 records", "1 record", "1,200 records"]
    assert [counted(n, "held batch") for n in (1, 2)] == ["1 held batch", "2 held batches"]
    assert [counted(n, "row is", "rows are") for n in (1, 2)] == ["1 row is", "2 rows are"]
