"""Ready-made Dags."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Context, Param

from airflow_paimon.hooks import DEFAULT_CONN_ID
from airflow_paimon.operators.base import get_table_label
from airflow_paimon.operators.batch import validate_callable
from airflow_paimon.operators.recovery import PaimonRecoveryOperator
from airflow_paimon.plugin.links import get_recovery_dag_id
from airflow_paimon.table_destinations import DestinationSpec
from paimon_sync.config.recovery_actions import RECOVERY_ACTIONS, RECOVERY_PARAMETERS
from paimon_sync.errors import RecoveryRefused, TransformAdded

if TYPE_CHECKING:
    from paimon_sync import Stream, Table

_APPROVAL_TASK_ID = "approve"
_SHOWN_PLAN_XCOM_KEY = "shown_plan"
_SNAPSHOT_SCHEMA = {"type": ["integer", "null"], "minimum": 0}
_STRING_SCHEMA = {"type": ["string", "null"]}
_LIST_SCHEMA = {"type": ["array", "null"], "items": {"type": "string"}}
_SCHEMAS: Mapping[str, Mapping[str, Any]] = {
    **dict.fromkeys(("snapshot", "to", "at"), _SNAPSHOT_SCHEMA),
    **dict.fromkeys(("first_partition", "last_partition"), _STRING_SCHEMA),
    **dict.fromkeys(("partitions", "ignore_columns"), _LIST_SCHEMA),
}
_DOCUMENTATION = "\n".join(
    [
        "Recovers a Paimon stream. `plan` changes nothing, and `apply` runs only after approval.\n",
        *(f"- `{action}`: {spec.description}" for action, spec in RECOVERY_ACTIONS.items()),
    ]
)


class _PlanApprovalOperator(ApprovalOperator):
    """Stores the plan that its form shows. A user can clear `plan` without clearing this task."""

    custom_operator_name = "ApprovalOperator"

    def execute(self, context: Context) -> Any:
        context["ti"].xcom_push(_SHOWN_PLAN_XCOM_KEY, self.body)
        return super().execute(context)


class _DagRecoveryOperator(PaimonRecoveryOperator):
    """Takes the arguments that are code from mappings, once the stream's table is known."""

    custom_operator_name = "PaimonRecoveryOperator"
    shallow_copy_attrs: Sequence[str] = ("python_callable", "transform", "code_arguments")

    def __init__(self, *, code_arguments: Mapping[str, Mapping[str, Any]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.code_arguments = code_arguments

    def _build_recovery_arguments(self, context: Context) -> dict[str, Any]:
        arguments = super()._build_recovery_arguments(context)
        if isinstance(self.plan, Mapping):
            shown_plan = context["ti"].xcom_pull(_APPROVAL_TASK_ID, key=_SHOWN_PLAN_XCOM_KEY)
            if shown_plan != self.plan["markdown"]:
                raise RecoveryRefused(
                    "The approval is of another plan: `plan` ran again after `approve` had started",
                    remedy="Clear `approve` and its downstream task, and approve the new plan.",
                )
        return arguments

    def _set_stream_code(self, table: Table) -> None:
        from paimon_sync import Stream

        stream = Stream(table, name=self.stream, store=self.hook.store)
        table_key = f"{get_table_label(stream)}/{self.stream}"
        unused_names = _list_unused_arguments(stream)
        for name, values in self.code_arguments.items():
            default = None if name in unused_names else values.get(self.stream)
            setattr(self, name, values.get(table_key, default))
        # One table's entry takes precedence over an entry of the other kind for all tables.
        if self.destination and self.python_callable:
            is_function = table_key in self.code_arguments["python_callable"]
            setattr(self, "destination" if is_function else "python_callable", None)


def _list_unused_arguments(stream: Stream) -> list[str]:
    """List the code that `stream` does not need, although another table's of its name may."""
    from airflow_paimon.stored_streams import LastRun

    names = []
    cursor = stream._context.cursor_manager.cached_cursor
    if (
        cursor
        and cursor.options
        and not (cursor.options.get("transform") or cursor.is_blocked_by(TransformAdded))
    ):
        names.append("transform")
    last_run = LastRun.from_stream(stream)
    if last_run.destination:
        names.append("python_callable")
    if last_run.task_id and (not last_run.destination or last_run.restore_destination()):
        names.append("destination")
    return names


def build_recovery_params(paimon_conn_id: str = DEFAULT_CONN_ID) -> dict[str, Param]:
    """Define the recovery Dag's params, for Airflow's form and for the status page's.

    :param paimon_conn_id: The default of the param of that name.
    :return: The params by name.
    """
    required: dict[str, Any] = {"type": "string", "minLength": 1}
    params = {
        "table": Param(description="db.table, or the table's location.", **required),
        "stream": Param(description="The stream's name.", **required),
        "action": Param(
            description="The Dag's documentation describes each.",
            enum=list(RECOVERY_ACTIONS),
            type="string",
        ),
        "reason": Param(description="Why, for the stream's history.", **required),
        "deliver": Param(
            False,
            description="Run the stream after the action, instead of leaving that to its own Dag.",
            type="boolean",
        ),
        "paimon_conn_id": Param(
            paimon_conn_id, description="The connection with the cursor store.", **required
        ),
    }
    for name, description in RECOVERY_PARAMETERS.items():
        actions = [action for action, spec in RECOVERY_ACTIONS.items() if name in spec.parameters]
        section = f"For {' and '.join(actions)}"
        params[name] = Param(None, description=description, section=section, **_SCHEMAS[name])
    return params


def build_paimon_recovery_dag(
    dag_id: str | None = None,
    *,
    paimon_conn_id: str = DEFAULT_CONN_ID,
    destinations: Mapping[str, DestinationSpec] | None = None,
    functions: Mapping[str, Callable[..., object]] | None = None,
    transforms: Mapping[str, Callable[[Any], Any]] | None = None,
    stream_arguments: Mapping[str, Mapping[str, Any]] | None = None,
    approval_arguments: Mapping[str, Any] | None = None,
    **dag_arguments: Any,
) -> DAG:
    """Build the Dag that plans, awaits approval for, and applies any recovery of any stream.

    A key of the mappings is a stream's name, or ``db.table/name`` for that stream of one table. A
    name alone applies only to streams whose cursor shows that they need such an entry.

    :param dag_id: By default the option ``[paimon] recovery_dag_id``, which the status page and
        task logs link to, or else ``paimon_recovery``.
    :param paimon_conn_id: The default of the param of that name.
    :param destinations: Those that the cursor lacks, such as a `Destination` subclass of your own.
    :param functions: The function of each stream that delivers to one.
    :param transforms: The transform of each stream that has one.
    :param stream_arguments: The arguments of `Stream` for each stream whose cursor is lost.
    :param approval_arguments: Those of `ApprovalOperator`, such as ``assigned_users``.
    :param dag_arguments: Those of ``DAG``, such as ``tags``.
    :return: The Dag, with the tasks ``plan``, ``approve`` and ``apply``.
    :raises InvalidArgument: One of `functions` is not a regular function.
    """
    params = build_recovery_params(paimon_conn_id)
    arguments: dict[str, Any] = {name: f"{{{{ params.{name} }}}}" for name in params}
    # The form submits a list with no item as [].
    arguments["partitions"] = "{{ params.partitions or None }}"
    arguments["code_arguments"] = {
        "destination": destinations or {},
        "python_callable": {key: validate_callable(f) for key, f in (functions or {}).items()},
        "transform": transforms or {},
        "stream_arguments": stream_arguments or {},
    }
    defaults: dict[str, Any] = {
        "description": "Plan, approve and apply a recovery of a Paimon stream",
        "doc_md": _DOCUMENTATION,
        "is_paused_upon_creation": False,
        "tags": ["paimon"],
    }
    dag_id = dag_id or get_recovery_dag_id()
    with DAG(dag_id, schedule=None, params=params, **(defaults | dag_arguments)) as dag:
        plan = _DagRecoveryOperator(task_id="plan", dry_run=True, **arguments)
        approve = _PlanApprovalOperator(
            task_id=_APPROVAL_TASK_ID,
            subject="{{ params.table }}, stream {{ params.stream }}: apply {{ params.action }}?",
            body="{{ ti.xcom_pull('plan').markdown }}",
            **(approval_arguments or {}),
        )
        # Once the action is recorded its plan is stale, so a retry could only hide the error.
        apply = _DagRecoveryOperator(
            task_id="apply", plan=plan.output, approval=approve.output, retries=0, **arguments
        )
        plan >> approve >> apply
    return dag
