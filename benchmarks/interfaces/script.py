"""The job in BENCH_JOB, as a script that uses the library."""

import json
import sys
from os import environ

from paimon_sync import Catalog, Stream
from paimon_sync.sinks import open_sink

job = json.loads(environ["BENCH_JOB"])
table = Catalog.open({"warehouse": job["warehouse"]}).table(job["table"])
stream = Stream(table, name="bench", store=job["store"], where=job["where"])
sink = open_sink(job["sink"], job["table"])
if sys.argv[1] == "load":
    stream.sync(sink)
elif not stream.verify_destination(sink).is_equal:
    sys.exit("The destination differs from the table")
sink.close()
