"""One small table in each format that the readers take."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

A = "My card has not come yet"
B = "Where is my refund, please?"
C = "我的卡还没有到怎么办"
FORMS = ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet", "a.xlsx"]


def save(name, rows):
    """Write a header and its rows in the format that the name's suffix says."""
    path = Path(name)
    records = [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]
    if path.suffix == ".xlsx":
        save_sheets(name, {"Sheet": rows})
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)
    return name


def save_sheets(name, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name
