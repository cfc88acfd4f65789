import pytest

from benchmarks import names, tables


def results(section, *cases):
    def row(name, seconds):
        outcome = {"seconds": seconds} if seconds else {"failure": "raises"}
        return {"name": name, "peer": not name.startswith("tso"), "peak_bytes": 1, **outcome}

    found = [
        {"section": section, "case": case, "rows": [row(*each) for each in rows.items()]}
        for case, rows in cases
    ]
    return {"tables": found}


def line(found, label):
    row = next(row for row in tables.targets_table(found).splitlines() if label in row)
    return [cell.strip() for cell in row.strip("|").split("|")][-2:]


@pytest.mark.parametrize(
    "seconds, expected",
    [
        ([1, 1, 50], ["aim reached", "mlp 1.00, cnn 1.00"]),
        ([1.15], ["met", "mlp 1.00, cnn 1.15"]),
        ([1.21], ["**missed**", "mlp 1.00, cnn 1.21"]),
        (None, ["**missed**", "mlp 1.00, cnn failed"]),
    ],
)
def test_a_target_is_met_only_if_every_case_meets_it(seconds, expected):
    mlp, cnn = ({names.PLAIN: [1], names.CLIPPED: each} for each in ([1], seconds))
    assert line(results("per-example", ("mlp", mlp), ("cnn", cnn)), "clipped") == expected


def test_lstm_ratios_are_geometric_means_and_a_peer_that_raises_proves_nothing():
    cases = [
        (size, {names.KERAS_GATE_MASKS: [keras], names.LAYER_GATE_MASKS: [1], names.FUSED: None})
        for size, keras in (("small", 1), ("large", 6.25))
    ]
    assert line(results("lstm", *cases), "a mask per gate") == ["met", "geometric mean 2.50"]
    assert line(results("lstm", *cases), "Fused") == ["not measured", ""]
