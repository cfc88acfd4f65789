import pytest

from benchmarks import names, tables


def cells(section, label, **cases):
    def row(name, seconds):
        outcome = {"seconds": seconds} if seconds else {"failure": "raises"}
        return {"name": name, "peer": not name.startswith("tso"), **outcome}

    found = [
        {"section": section, "case": case, "rows": [row(*each) for each in rows.items()]}
        for case, rows in cases.items()
    ]
    table = tables.targets_table(section, [{"tables": found, "machine": {"TensorFlow": "1"}}])
    lines = [line.strip("|").split("|")[3:] for line in table.splitlines() if label in line]
    return [cell.strip() for line in lines for cell in line]


@pytest.mark.parametrize(
    "seconds, expected",
    [([1, 1, 50], "1.00"), ([1.15], "1.15"), ([1.16], "**1.16**"), (None, "**failed**")],
)
def test_each_case_that_misses_is_marked(seconds, expected):
    mlp, cnn = ({names.PLAIN: [1], names.CLIPPED: each} for each in ([1], seconds))
    assert cells("per-example", "Clipped sum / plain", mlp=mlp, cnn=cnn) == ["1.00", expected]


def test_the_fastest_peer_that_runs_counts():
    rows = {names.CLIPPED: [1], **dict(zip(names.CLIPPING_PEERS, [None, [4], [8]]))}
    assert cells("per-example", "the fastest", mlp=rows) == ["0.25"]


def test_a_layer_is_held_to_the_geometric_mean_and_a_peer_that_raises_proves_nothing():
    keras, ours = (name.format(names.LSTM_ONE_MASK) for name in (names.KERAS, names.COMPILED))
    cases = {
        size: {keras: [seconds], ours: [1], names.PYTORCH: None}
        for size, seconds in (("small", 1), ("large", 6.25))
    }
    assert cells("lstm", "Keras / compiled", **cases) == ["1.00", "6.25", "**2.50**"]
    assert cells("lstm", "PyTorch", **cases) == []


def test_the_summary_has_a_range_for_each_headline_that_was_measured():
    def table(case, seconds):
        rows = {names.PLAIN: [2], names.CLIPPED: [seconds]}
        rows = [{"name": name, "peer": False, "seconds": each} for name, each in rows.items()]
        return {"section": "per-example", "case": case, "rows": rows}

    runs = [{"tables": [table("mlp", 2.2), table("cnn", 2.4)]}, {"tables": [table("mlp", 1.8)]}]
    (line,) = tables.summary(runs).splitlines()[2:]
    assert "0.90 to 1.20 times `tf.gradients`" in line and tables.summary([]) == ""
