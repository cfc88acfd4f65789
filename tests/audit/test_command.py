import json

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.audit.test_audit import loop, three_terms
from tests.cells.zoo import UNITS, rnn_cell, unroll
from tests.support import session
from tfsafeops._audit import files
from tfsafeops._cli.main import main


@pytest.fixture(autouse=True)
def already_loaded(monkeypatch):
    monkeypatch.setattr("tfsafeops._cli.main.load_tensorflow_quietly", lambda: None)


def write_saved_model(path, as_text):
    with session() as opened:
        builder = tf.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(opened, ["train"])
        builder.add_meta_graph(["serve"])
        builder.save(as_text)


def graph_text():
    return str(tf.get_default_graph().as_graph_def())


WRITERS = {
    "model.meta": lambda path: tf.train.export_meta_graph(str(path)),
    "text.meta": lambda path: tf.train.export_meta_graph(str(path), as_text=True),
    "graph.pb": lambda path: path.write_bytes(
        tf.get_default_graph().as_graph_def().SerializeToString()
    ),
    "graph.pbtxt": lambda path: path.write_text(graph_text()),
    "windows.pbtxt": lambda path: path.write_text(graph_text().replace("\n", "\r\n"), "utf-16"),
    "saved_model": lambda path: write_saved_model(path, False),
    "saved_model_text": lambda path: write_saved_model(path, True),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.quick_cases(2)
def test_every_format(name, tmp_path, capfd):
    loop(three_terms)
    unroll(rnn_cell.MultiRNNCell([rnn_cell.BasicRNNCell(UNITS)] * 2))
    WRITERS[name](tmp_path / name)
    assert main(["audit", str(tmp_path / name), "--json", "--any-size"]) == 1
    findings = json.loads(capfd.readouterr().out)
    assert findings == [finding._asdict() for finding in tso.audit(tmp_path / name, any_size=True)]
    assert not capfd.readouterr().err
    assert [finding["kind"] for finding in findings] == ["temporary_variable", "tied_cells"]
    assert all({"kind", "op", "source", "fix"} <= set(finding) for finding in findings)


def test_the_report_and_the_exit_status(tmp_path, capsys):
    path = str(tmp_path / "model.meta")
    weight = tf.get_variable("w", [2])
    tf.train.export_meta_graph(path)
    assert (main(["audit", path]), capsys.readouterr().out) == (0, f"{path}: no findings\n")
    assert (main(["audit", path, "--json"]), capsys.readouterr().out) == (0, "[]\n")
    tf.map_fn(three_terms, weight, parallel_iterations=2)
    tf.train.export_meta_graph(path)
    assert (main(["audit", path]), capsys.readouterr().out) == (0, f"{path}: no findings\n")
    assert main(["audit", path, "--any-size"]) == 1
    report = capsys.readouterr().out
    assert report.startswith("temporary_variable: map/while") and report.endswith(": 1 finding\n")


def too_large(path):
    with path.open("wb") as file:
        file.truncate(files.MAX_BINARY_MIB * 2**20 + 1)


def truncated(path):
    loop(three_terms)
    path.write_bytes(tf.train.export_meta_graph().SerializeToString()[:1000])


@pytest.mark.parametrize(
    "write, problem",
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "no saved_model.pb"),
        (lambda path: path.touch(), "holds no graph"),
        (lambda path: path.write_bytes(bytes(range(256))), "holds no graph"),
        (lambda path: path.write_text("Some notes.\n"), "holds no graph"),
        (truncated, "holds no graph"),
        (lambda path: path.write_bytes(b"\n\t\n\x01a\x12\x04Neg\xff"), "holds no graph"),
        (lambda path: path.write_text('node {\n  name: "a"\n  op: "Neg"\n'), "not a valid graph"),
        (lambda path: path.write_text('node {name: "a" op: "Neg" input: "b"}'), "no op 'b'"),
        (lambda path: path.write_text('node {name: "a" op: "Neg" input: "a"}'), "cycle"),
        (too_large, "1024 MiB"),
    ],
)
def test_an_unreadable_file_gets_one_line(write, problem, tmp_path, capfd):
    write(tmp_path / "graph.pb")
    assert main(["audit", str(tmp_path / "graph.pb")]) == 2
    out, err = capfd.readouterr()
    assert not out and err.count("\n") == 1 and problem in err
