import pytest

from tfsafeops._cli.corpus import MIN_PASSAGES, STEPS, load_corpus
from tfsafeops._cli.main import main

TEXTS = {
    "accents": "Señor Müller paid £5 for a crème brûlée.\nOù est la forêt, José?\n" * 10,
    "one accent": "Plain words fill this line, and the next.\n" * 20 + "So naïve.\n" + "End. " * 20,
    "code": "x[i] = {'é': (a+b)**2}; y->z |= ~0x1F; /* <<< */ $@#\n" * 12,
}


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, kind, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXTS[kind].replace("\n", newline).encode(encoding))
    expected = TEXTS[kind].strip().replace("\n", " ")
    assert "".join(load_corpus(str(path)).passages) == expected[: (len(expected) - 1) // 48 * 48]


def test_rows_hold_a_passage_and_the_next_character(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(("abcdefg" * 99)[: MIN_PASSAGES * STEPS + 1])
    corpus = load_corpus(str(path))
    assert corpus.ids.shape == (MIN_PASSAGES, STEPS + 1)
    assert (corpus.ids[:-1, -1] == corpus.ids[1:, 0]).all()
    assert len(set(zip("".join(corpus.passages), corpus.ids[:, :-1].ravel()))) == 7
    assert corpus.ids.max() < corpus.alphabet_size


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \r\n\r\n", "is empty"),
        (b"Too few words.", "too short"),
        (bytes(range(256)) * 9 + b"\xd8", "is not text"),
    ],
    ids=["missing", "empty", "blank", "short", "binary"],
)
def test_an_unusable_file_gets_one_line(tmp_path, capsys, content, cause):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", "--text", str(path)]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert cause in line and str(path) in line and not output.out


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_duration_is_refused(capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--seconds", seconds])
    assert "positive number" in capsys.readouterr().err
