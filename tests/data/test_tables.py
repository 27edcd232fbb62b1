import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import clinic_rows, write_table

import unswayed as us
from unswayed.core import examples
from unswayed.data.schema import ReadOptions
from unswayed.experiment.assembly import make_threat
from unswayed.experiment.settings import TrainSettings

ROWS = clinic_rows()


def read(path, **options):
    return us.load_data(path, ReadOptions(**{"label": "outcome", "site": "site", **options}))


def changed(column, change):
    position = ROWS[0].index(column)
    return [ROWS[0]] + [
        [*row[:position], change(row[position], i), *row[position + 1 :]]
        for i, row in enumerate(ROWS[1:])
    ]


@pytest.fixture
def clean(tmp_path):
    return read(write_table(tmp_path / "clean.csv", ROWS))


def assert_same(data, clean):
    assert data.schema == clean.schema and data.is_test.equal(clean.is_test)
    torch.testing.assert_close(
        data.everything.tensors(), clean.everything.tensors(), atol=0, rtol=0
    )


def test_features_come_from_the_cells_and_the_training_rows(clean):
    assert clean.schema.features == [
        "age",
        "income",
        "income is missing",
        "dose",
        "ward=east",
        "ward=west",
    ]
    assert clean.schema.classes == ("ill", "well") and len(clean.test) == 48
    x, y = clean.everything.tensors()
    _, age, income, dose, _, outcome = ROWS[1]
    assert x[0].tolist() == pytest.approx([float(age), float(income), 0, float(dose), 0, 1])
    assert clean.schema.classes[y[0]] == outcome
    known = [
        float(row[2])
        for row, test in zip(ROWS[1:], clean.is_test, strict=True)
        if row[2] and not test
    ]
    assert x[3, 1:3].tolist() == pytest.approx([np.median(known), 1])
    torch.testing.assert_close(
        torch.tensor(clean.schema.std), clean.train.tensors()[0].std(0, correction=0)
    )


COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
VARIANTS = {
    "semicolons and decimal commas": (COMMAS, {"delimiter": ";"}),
    "tabs": (ROWS, {"delimiter": "\t"}),
    "byte-order mark and CRLF": (ROWS, {"start": "\ufeff", "end": "\r\n"}),
    "empty rows": ([*ROWS[:5], [""], [""] * 6, *ROWS[5:], [""]], {}),
    "title": (ROWS, {"start": "Patients, by outcome\n\n"}),
    "padded title": (
        [["Export", *[""] * 5], [""] * 6, *COMMAS],
        {"delimiter": ";", "end": "\r\n", "start": "\ufeff"},
    ),
    "a line of spaces, and mixed line ends": ([*ROWS[:5], ["  \r"], *ROWS[5:]], {}),
    "a category in capitals": (changed("ward", lambda v, i: v.upper() if i % 2 else v), {}),
    "sep line": (COMMAS, {"delimiter": ";", "start": "sep=;\n"}),
    "quoted decimal commas": ([[f'"{cell}"' for cell in row] for row in COMMAS], {}),
    "spaces": (ROWS, {"delimiter": ", "}),
    "index and trailing columns": ([[str(i or ""), *row, ""] for i, row in enumerate(ROWS)], {}),
    "thousands and currency": (
        changed("income", lambda v, i: f'"${float(v):,}"' if v else "N/A"),
        {},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, clean, name):
    rows, options = VARIANTS[name]
    assert_same(read(write_table(tmp_path / "it's [1].csv", rows, **options)), clean)


def test_a_row_of_totals_sets_no_range(tmp_path, clean):
    data = read(write_table(tmp_path / "t.csv", [*ROWS, ["Total", "1e5", "1e9", "999", "", ""]]))
    assert data.schema.columns == clean.schema.columns and data.schema.std == clean.schema.std


def test_parquet_reads_as_the_clean_file(tmp_path, clean):
    columns = dict(zip(ROWS[0], zip(*ROWS[1:], strict=True), strict=True))
    columns |= {
        name: [float(v) if v else None for v in columns[name]] for name in ("age", "income", "dose")
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert_same(read(tmp_path / "t.parquet"), clean)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            changed("age", lambda v, i: "4O" if i == 9 else v),
            "row 11: column 'age' holds '4O', which is not a number",
        ),
        (changed("dose", lambda v, i: '"1,5"' if i == 9 else v), "one decimal mark"),
        (changed("dose", lambda v, i: "inf" if i == 9 else v), "too large"),
        (changed("dose", lambda v, i: f"{i} mg"), "--ignore"),
        (changed("outcome", lambda v, i: v.upper() if i == 9 else v), "differ only in case"),
        (changed("outcome", lambda v, i: f"{i}.5"), "Check which column is the label"),
        (changed("dose", lambda v, i: "1,2" if i == 9 else v), "Row #11"),
        ([["site", "age", "age", "dose", "ward", "outcome"], *ROWS[1:]], "more than one column"),
        (
            [["site", "age", "income", "dose", "ward", "outcomes"], *ROWS[1:]],
            "Did you mean 'outcomes'",
        ),
        ([*ROWS, *ROWS], "row 242"),
        (ROWS[:1], "no rows"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(tmp_path, rows, message):
    with pytest.raises(us.UnswayedError, match=message):
        read(write_table(tmp_path / "t.csv", rows))


@pytest.mark.parametrize("mark", [".", ","])
def test_an_open_decimal_mark_is_asked_for(tmp_path, mark):
    path = write_table(
        tmp_path / "t.csv",
        [["a", "y"], *([f"{i}{mark}234", str(i % 2)] for i in range(1, 11))],
        ";",
    )
    with pytest.raises(us.UnswayedError, match="--decimal"):
        read(path, label="y", site=None)
    for decimal in ".,":
        first = read(path, label="y", site=None, decimal=decimal).everything.tensors()[0][0, 0]
        assert first == pytest.approx(1.234 if decimal == mark else 1234)


def test_a_site_that_lacks_a_class_and_reorders_columns_encodes_alike(tmp_path, clean):
    keep = [i for i, row in enumerate(ROWS[1:]) if row[5] == "well" and row[4] == "west"]
    path = write_table(tmp_path / "site.csv", [ROWS[0][::-1], *(ROWS[i + 1][::-1] for i in keep)])
    site = us.load_data(path, schema=clean.schema)
    torch.testing.assert_close(site.everything.tensors(), clean.everything.take(torch.tensor(keep)))


def test_shards_come_from_a_column_or_from_one_file_each(tmp_path, clean):
    assert sum(map(len, clean.by_site().values())) == len(clean.train)
    (tmp_path / "sites").mkdir()
    for name, rows in {"north": ROWS[1:101], "south": ROWS[101:201], "test": ROWS[201:]}.items():
        write_table(tmp_path / "sites" / f"{name}.csv", [ROWS[0], *rows])
    data = read(tmp_path / "sites", site=None, ignore=("site",))
    assert {name: len(shard) for name, shard in data.by_site().items()} == {
        "north": 100,
        "south": 100,
    }
    assert len(data.test) == 40


def test_epsilon_is_a_share_of_the_range_and_categories_never_move(clean):
    threat = make_threat(
        TrainSettings(epsilon=0.1, frozen=("age",), feature_radius={"dose": 0.5}), clean.schema
    )
    income = clean.train.tensors()[0][:, 1]
    radii = (threat.epsilon * threat.scale).tolist()
    assert radii == pytest.approx([0, 0.1 * float(income.max() - income.min()), 0, 0.5, 0, 0])


def test_a_table_past_the_memory_limit_streams_from_disk(tmp_path, clean, monkeypatch):
    monkeypatch.setattr(examples, "MEMORY_LIMIT", 100)
    streamed = read(tmp_path / "clean.csv")
    assert isinstance(streamed.everything.rows, examples.DiskRows)
    assert_same(streamed, clean)
