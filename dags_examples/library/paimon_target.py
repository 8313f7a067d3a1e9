"""Keep a copy of a table in another warehouse, and record its size for a day.

python paimon_target.py SOURCE_TABLE WAREHOUSE CURSOR_STORE DAY
"""

import sys

from paimon_sync import Stream, Table
from paimon_sync.sinks import PaimonSink


def main(source: str, warehouse: str, store: str, day: str) -> None:
    catalog = {"warehouse": warehouse}

    copy = PaimonSink(catalog, "mart.copy")
    Stream(Table.open(source), name="to-mart", store=store).sync(copy)

    report = PaimonSink(catalog, "mart.counts").write(
        {"row_count": [copy.table().scan().to_arrow().num_rows]},
        mode="overwrite",
        partition={"day": day},
        idempotency_key=f"count-{day}",
    )
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
