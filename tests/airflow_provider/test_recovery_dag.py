"""The recovery Dag's tasks, rendered and run without a scheduler. test_services.py has one."""

import json
import shutil
from urllib.parse import parse_qsl, urlsplit

import duckdb
import pyarrow.compute as pc
import pytest
from airflow.sdk.exceptions import AirflowFailException, ParamValidationError

from airflow_paimon.dags import build_paimon_recovery_dag
from airflow_paimon.destinations import ToDuckDB, ToPaimon, ToParquet
from airflow_paimon.operators import PaimonBatchOperator, PaimonSyncOperator
from paimon_sync import Table
from tests.airflow_provider.support import build_task_context, run_operator
from tests.airflow_provider.test_recovery import build_approval
from tests.cli.support import find_command, run_shell_command
from tests.docs.manual import snippet
from tests.stream.mirror import InMemoryDestination
from tests.support.source_table import SourceTable

STREAM = {"table": "shop.events", "stream": "s"}


def run_task(task_id, conf, builder_arguments, shown_plan=None, **inputs):
    dag = build_paimon_recovery_dag(**builder_arguments)
    dag.params.update({**STREAM, "reason": "ticket 7", **conf})
    context = build_task_context(params=dag.params.validate())
    context["dag_run"].triggering_user_name = "requester"
    context["ti"].xcom_push("shown_plan", shown_plan)
    task = dag.get_task(task_id)
    task.plan = task.approval = None
    task.render_template_fields(context)
    vars(task).update(inputs)
    return json.loads(json.dumps(task.execute(context)))


def plan_recovery(conf, **builder_arguments):
    return run_task("plan", conf, builder_arguments)


def recover(conf, plan=None, approved_plan=None, **builder_arguments):
    approval = build_approval("Approve") | {"params_input": {}}
    plan = plan or plan_recovery(conf, **builder_arguments)
    shown_plan = (approved_plan or plan)["markdown"]
    return run_task("apply", conf, builder_arguments, shown_plan, plan=plan, approval=approval)


def mask_values(rows):
    index = rows.schema.get_field_index("v")
    return rows.set_column(index, rows.field(index), pc.subtract(rows["v"], rows["v"]))


class DuckDBMirror:
    """A table with the partitions a, b and c, which an Airflow task delivers to DuckDB."""

    def __init__(self, warehouse):
        self.source = SourceTable(warehouse.root, keyed=True)
        self.source.write((1, "a", 1), (2, "b", 2), (3, "c", 3))
        self.stream = warehouse.create_stream(self.source)
        self.path = str(warehouse.root.parent / "mart.duckdb")
        self.destination = ToDuckDB(self.path, "copy_of_{table}")
        self.sync()

    def sync(self, **arguments):
        return run_operator(PaimonSyncOperator, destination=self.destination, **STREAM | arguments)

    def execute(self, statement):
        with duckdb.connect(self.path) as connection:
            return connection.execute(statement).fetchall()

    def list_values(self):
        return [value for (value,) in self.execute("SELECT v FROM copy_of_events ORDER BY id")]


@pytest.fixture
def mirror(warehouse):
    return DuckDBMirror(warehouse)


def test_params_in_task_log_recover_blocked_stream(mirror):
    mirror.source.commit_ids(4, 5, 6)
    mirror.source.find_file(3).unlink()
    with pytest.raises(AirflowFailException) as raised:
        mirror.sync()
    lines = str(raised.value).partition("trigger the Dag paimon_recovery")[2].splitlines()
    conf = json.loads(lines[1])
    assert dict(parse_qsl(urlsplit(lines[2].strip()).query)) == {**conf, "snapshot": "3"}

    conf["deliver"] = True
    plan = plan_recovery(conf | {"reason": "*lost* {{ 1 + 1 }}\n# disk"})
    assert "Then run the stream.\n\n**Rows that will never be delivered: 1**" in plan["markdown"]
    assert "- Destination: DuckDB copy\\_of\\_events" in plan["markdown"]
    assert plan["markdown"].endswith("- Reason: \\*lost\\* {{ 1 + 1 }} \\# disk")
    assert (mirror.list_values(), mirror.stream.history()) == ([1, 2, 3], [])

    recover(conf, plan)
    event = mirror.stream.history()[-1]
    assert (event["by"], event["reason"]) == ("on-call", "ticket 7 (requested by requester)")
    assert mirror.list_values() == [1, 2, 3, 4, 6]


def test_command_in_task_log_reaches_destination_with_custom_name(mirror, monkeypatch):
    mirror.source.commit_ids(4, 5, 6)
    mirror.source.find_file(3).unlink()
    with pytest.raises(AirflowFailException) as raised:
        mirror.sync()
    monkeypatch.setenv("PAIMON_SYNC_SINK", f"duckdb:{mirror.path}?check_row_count=true")
    result = run_shell_command(find_command(str(raised.value), "abandon"), "y\n")
    assert result.exit_code == 0, result.stderr
    assert mirror.list_values() == [1, 2, 3, 4]


def test_refused_abandon_prints_command_with_stored_destination(mirror):
    mirror.source.commit_ids(4, 5)
    mirror.source.find_file(3).unlink()
    with pytest.raises(AirflowFailException) as raised:
        plan_recovery({"action": "abandon", "snapshot": 3})
    assert "--sink-option table=copy_of_events" in str(raised.value)
    assert "?table=NAME" not in str(raised.value)


def test_abandon_accept_and_retire(mirror):
    mirror.source.commit_ids(4, 5)
    mirror.source.find_file(2).unlink()
    with pytest.raises(AirflowFailException, match="SnapshotUnreadable"):
        mirror.sync()
    assert recover({"action": "abandon"})["rows_given_up"] == 1

    with pytest.raises(AirflowFailException, match='"action": "accept"'):
        mirror.sync(transform=mask_values)
    for action in ("accept", "resync"):
        with pytest.raises(AirflowFailException, match="may have old arguments"):
            plan_recovery({"action": action, "deliver": True})
    recover({"action": "accept"})
    mirror.sync(transform=mask_values)
    assert mirror.list_values() == [1, 2, 3, 0]

    recover({"action": "retire"})
    assert mirror.stream.status().state == "retired"
    actions = [event["action"] for event in mirror.stream.history()]
    assert actions == ["abandon", "accept", "retire"]


def test_plan_for_other_destination_or_parameters_is_rejected(mirror):
    with pytest.raises(AirflowFailException, match="to is '0', but `plan` was made for '1'"):
        recover({"action": "reset", "to": 0}, plan_recovery({"action": "reset", "to": 1}))
    plan = plan_recovery({"action": "resync", "partitions": ["p=a"]})
    with pytest.raises(AirflowFailException, match="partitions is None"):
        recover({"action": "resync"}, plan)

    plan = plan_recovery({"action": "repair"})
    mirror.destination = ToDuckDB(mirror.path, "other")
    with pytest.raises(AirflowFailException, match="DestinationMismatch"):
        mirror.sync()
    with pytest.raises(AirflowFailException, match="destination is 'DuckDB other"):
        recover({"action": "repair"}, plan)
    assert mirror.stream.history() == []


def test_approval_of_earlier_plan_is_rejected(mirror):
    conf = {"action": "reset", "to": 0}
    approved_plan = plan_recovery(conf)
    mirror.source.commit_ids(4)
    mirror.sync()
    with pytest.raises(AirflowFailException, match="The approval is of another plan"):
        recover(conf, plan_recovery(conf), approved_plan)
    assert mirror.stream.history() == []


def test_builder_entries_of_other_tables_are_not_used(mirror, tmp_path):
    mirror.execute("UPDATE copy_of_events SET v = 9 WHERE id = 2")
    mirror.source.commit_ids(4)
    code = {"destinations": {"s": ToParquet(str(tmp_path))}, "transforms": {"s": mask_values}}
    recover({"action": "resync", "deliver": True}, functions={"s": print}, **code)
    assert mirror.list_values() == [1, 2, 3, 4]


def test_stored_destination_has_defaults_of_last_run(warehouse, tmp_path, monkeypatch):
    source = SourceTable(warehouse.root)
    source.commit_ids(1)
    run_operator(PaimonSyncOperator, destination=ToPaimon("copy.{table}"), **STREAM)
    source.commit_ids(2)
    other_connection = warehouse.connection | {"host": str(tmp_path / "other")}
    monkeypatch.setenv("AIRFLOW_CONN_OTHER", json.dumps(other_connection))
    # A REST catalog's directories are not named after its tables.
    monkeypatch.setattr("paimon_sync.table._derive_table_name", lambda root: "uuid")
    recover({"action": "drain", "table": str(source.path), "paimon_conn_id": "other"})
    assert Table.open(warehouse.root / "copy.db/events").scan().to_arrow().num_rows == 2


def test_resync_of_partition_range_is_delivered_although_stream_is_busy(mirror):
    mirror.execute("UPDATE copy_of_events SET v = 0")
    conf = {"action": "resync", "first_partition": "p=b", "last_partition": "p=c", "deliver": True}
    plan = plan_recovery(conf | {"partitions": []})
    mirror.source.commit_ids(4)
    mirror.sync()
    assert recover(conf, plan)["delivered"]["partitions"] == ["p=b", "p=c"]
    assert mirror.list_values() == [0, 2, 3, 4]
    recover({"action": "resync", "partitions": ["p=a"], "deliver": True})
    assert mirror.list_values() == [1, 2, 3, 4]


def test_repair_pause_resume_reset_delete_and_adopt(mirror):
    mirror.execute("UPDATE copy_of_events SET v = 0 WHERE id = 2")
    assert recover({"action": "repair"})["rows_to_deliver"] == 1
    recover({"action": "pause"})
    with pytest.raises(AirflowFailException, match="the stream is paused"):
        plan_recovery({"action": "resync", "deliver": True})
    recover({"action": "resume"})
    recover({"action": "reset", "to": 1})
    actions = [event["action"] for event in mirror.stream.history()]
    assert actions == ["repair", "pause", "resume", "reset"]

    recover({"action": "delete"})
    with pytest.raises(AirflowFailException, match="has no cursor"):
        plan_recovery({"action": "adopt"})
    code = {"destinations": {"s": mirror.destination}, "stream_arguments": {"s": {}}}
    assert recover({"action": "adopt"}, **code)["cursor_after"] == 1
    mirror.source.commit_ids(4)
    recover({"action": "resync", "partitions": ["p=b"], "deliver": True}, **code)
    assert mirror.sync()["partitions"] == ["p=a", "p=b"]
    assert mirror.list_values() == [1, 2, 3, 4]


@pytest.mark.parametrize("by_location", [False, True])
def test_stream_of_dropped_table_can_only_be_removed(mirror, by_location):
    table = {"table": str(mirror.source.path)} if by_location else {}
    shutil.rmtree(mirror.source.path)
    with pytest.raises(AirflowFailException, match='"action": "retire"'):
        plan_recovery({"action": "resync", **table})
    recover({"action": "delete", **table})
    assert mirror.stream.store.streams() == []


def test_function_and_transform_come_from_builder(warehouse):
    source = SourceTable(warehouse.root)
    source.commit_ids(1)
    destination = InMemoryDestination()

    def drop_values(rows):
        return rows.drop_columns("v")

    run_operator(PaimonBatchOperator, python_callable=destination, transform=drop_values, **STREAM)
    source.commit_ids(2)
    conf = {"action": "drain"}
    transforms = {"s": drop_values}
    with pytest.raises(AirflowFailException, match="it is: A Python function"):
        plan_recovery(conf, transforms=transforms)
    functions = {"s": print, "shop.events/s": destination}
    with pytest.raises(AirflowFailException, match="has a transform"):
        plan_recovery(conf, functions=functions)
    recover(conf, functions=functions, transforms=transforms)
    assert destination.rows == [(1, "a"), (2, "a")]


def test_invalid_params_are_rejected(mirror):
    for conf in ({"action": "rsync"}, {"action": "reset", "to": "x"}, {"reason": ""}):
        with pytest.raises(ParamValidationError):
            plan_recovery({"action": "pause"} | conf)
    with pytest.raises(AirflowFailException, match="resync takes only"):
        plan_recovery({"action": "resync", "snapshot": 3})
    with pytest.raises(AirflowFailException, match="cannot run after pause"):
        plan_recovery({"action": "pause", "deliver": True})
    with pytest.raises(AirflowFailException, match="is of pause, expected delete"):
        recover({"action": "delete"}, plan_recovery({"action": "pause"}))


@pytest.mark.manual("docs/airflow-recovery.md#functions-and-transforms")
def test_manual_builds_dag_with_functions_and_approvers():
    code = {"publish_orders": print, "mask_emails": print}
    exec(snippet("docs/airflow-recovery.md#functions-and-transforms"), code)
    assert code["dag"].task_ids == ["plan", "approve", "apply"]
    assert code["dag"].get_task("approve").assigned_users == [{"id": "ana", "name": "ana"}]
