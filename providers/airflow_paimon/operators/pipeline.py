"""The operator that delivers many tables in one task, and the task that reports their errors."""

import zlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import AssetAlias, BaseOperator, Context, TaskGroup
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException

from airflow_paimon.arguments import normalize_templated, parse_flag, parse_list, parse_mapping
from airflow_paimon.destinations import Address
from airflow_paimon.events import (
    SUBSCRIBER,
    add_alias_events,
    build_event_extra,
    update_asset_events,
)
from airflow_paimon.exceptions import format_error, translate_errors
from airflow_paimon.hooks import PaimonHook
from airflow_paimon.lineage import TableLineage
from airflow_paimon.metrics import has_metrics_backend
from airflow_paimon.operators.base import PaimonOperator, PaimonRunOperator
from airflow_paimon.table_destinations import CachingHook, DestinationSpec, TableDestinations
from paimon_sync.config.allocator import disable_huge_pages
from paimon_sync.config.identifier import split_branch, split_database
from paimon_sync.config.values import parse_count
from paimon_sync.errors import InvalidArgument, NotFound, PaimonError

if TYPE_CHECKING:
    from paimon_sync import Pipeline
    from paimon_sync.pipeline import PipelineSummary

_ERRORS_XCOM_KEY = "errors"
_MAX_NAMED_TABLES = 20
_MAX_GROUP_COUNT = 1024
_PIPELINE_ARGUMENTS = ("max_workers", "max_memory", "batch_timeout", "on_dropped_table")


class PaimonPipelineOperator(PaimonRunOperator):
    """Delivers many tables side by side, with an asset event and lineage for each changed one.

    Airflow emits events only if a task succeeds. So the operator adds a downstream task,
    ``<task_id>_errors``, which fails the run if some tables failed, and is skipped otherwise.
    Unlisted arguments are `Pipeline`'s and `Stream`'s.

    :param tables: Names and patterns, such as ``shop.*``.
    :param destination: One of `airflow_paimon.destinations`, or a sink's URL or mapping. In its
        table or location, ``{database}`` and ``{table}`` stand for those of each source table.
    :param exclude: Names and patterns to leave out.
    :param overrides: For a table or a pattern, its own arguments of `Stream`, ``on_dropped_table``
        or ``destination``. A mapping as ``destination`` changes the default one's arguments.
    :param asset_name: The name of each table's asset, with ``{database}`` and ``{table}``. By
        default, the URI of its destination.
    :param group_index: Deliver only the tables of this group. See `build_paimon_pipeline_tasks`.
    :param group_count: The number of groups.
    """

    template_fields: Sequence[str] = (
        *PaimonRunOperator.template_fields,
        *("tables", "destination", "exclude", "overrides", "asset_name"),
        *_PIPELINE_ARGUMENTS,
    )
    inherits_from_skipmixin = True

    def __init__(
        self,
        *,
        tables: str | Sequence[str],
        destination: DestinationSpec,
        exclude: str | Sequence[str] | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | str | None = None,
        asset_name: str | None = None,
        max_workers: int | str | None = None,
        max_memory: int | str | None = None,
        batch_timeout: float | timedelta | str | None = None,
        on_dropped_table: str | None = None,
        group_index: int = 0,
        group_count: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tables = tables
        self.destination = destination
        self.exclude = exclude
        self.overrides = overrides
        self.asset_name = asset_name
        self.max_workers = max_workers
        self.max_memory = max_memory
        self.batch_timeout = batch_timeout
        self.on_dropped_table = on_dropped_table
        self.group_count = parse_count("group_count", group_count, _MAX_GROUP_COUNT)
        self.group_index = parse_count("group_index", group_index, self.group_count - 1, minimum=0)
        # Unlike an asset, an alias can have events for tables that are known only at run time.
        if not any(isinstance(outlet, AssetAlias) for outlet in self.outlets):
            self.outlets = [*self.outlets, _build_default_alias(self.dag_id, self.task_id)]
        # An instance of a mapped task is created at run time, and is not in its Dag.
        if (dag := self.get_dag()) and dag.task_dict.get(self.task_id) is self:
            self >> PaimonPipelineErrorsOperator(
                task_id=f"{kwargs['task_id']}_errors", dag=dag, task_group=self.task_group
            )

    @cached_property
    def hook(self) -> PaimonHook:
        """The hook of `paimon_conn_id`, created on first use."""
        return CachingHook(self.paimon_conn_id)

    def execute(self, context: Context) -> dict[str, Any]:
        disable_huge_pages()
        with translate_errors():
            self._format_asset_name("database.table")
            overrides = parse_mapping("overrides", self.overrides)
            with TableDestinations(self.hook, self.destination, overrides) as destinations:
                pipeline = self._open_pipeline(destinations)
                summary = pipeline.sync_tables(
                    self._select_tables(pipeline),
                    normalize_templated(self.time_limit),
                    stop=lambda: self._is_killed,
                    on_batch=self.record_batch,
                    max_batches=normalize_templated(self.max_batches),
                )
            addresses = self._resolve_addresses(summary, destinations)
            errors = {table: format_error(error, table) for table, error in summary.errors.items()}
            for table, message in errors.items():
                self.log.error("%s failed: %s", table, message)
            self._send_metrics(pipeline, summary)
            self._validate_outcome(context, summary, errors)
        extras = self._report_changes(context, pipeline, summary, addresses)
        update_asset_events(context, self.outlets, {"tables": extras, "failed_tables": [*errors]})
        self._signal_errors_task(context, errors)
        self.acknowledge_after_success(
            context, partial(pipeline.acknowledge_changes, summary.changes)
        )
        self.log.info(
            "%s table(s) changed, %s failed and %s did not change.",
            *(len(extras), len(errors), len(summary.tables.keys() - extras.keys())),
        )
        return {"tables": extras, "errors": errors}

    def _open_pipeline(self, destinations: TableDestinations) -> Pipeline:
        from paimon_sync import Pipeline

        values = {name: normalize_templated(getattr(self, name)) for name in _PIPELINE_ARGUMENTS}
        pipeline = Pipeline(
            self.hook.catalog,
            name=self.stream,
            tables=parse_list("tables", self.tables, splits_commas=True) or [],
            exclude=parse_list("exclude", self.exclude, splits_commas=True),
            sink=destinations.open_sink,
            store=self.hook.store,
            overrides=destinations.stream_overrides,
            **{name: value for name, value in values.items() if value is not None},
            **self.get_stream_arguments(),
        )
        pipeline.track_changes(SUBSCRIBER)
        pipeline._annotate(
            SUBSCRIBER,
            lambda table: self.build_annotation(table, destinations.get_destination(table)),
        )
        return pipeline

    def _select_tables(self, pipeline: Pipeline) -> list[str] | None:
        """Return the tables of this task's group. A table stays in its group when others come."""
        if self.group_count == 1:
            return None
        membership = pipeline._registry.discover()
        if not (membership.members or membership.errors):
            raise self._create_no_match_error()
        labels = (member.label for member in membership.members)
        return [
            label
            for label in labels
            if zlib.crc32(label.encode()) % self.group_count == self.group_index
        ]

    def _create_no_match_error(self) -> NotFound:
        return NotFound(f"No table matches tables={self.tables!r}")

    def _validate_outcome(
        self, context: Context, summary: PipelineSummary, errors: Mapping[str, str]
    ) -> None:
        """Fail or skip the task, unless it has events to emit. The cursors keep those meanwhile."""
        if self._is_killed:
            raise AirflowException("Stopped on request")
        if not (summary.tables or errors) and self.group_count == 1:
            raise self._create_no_match_error()
        can_skip = parse_flag("skip_if_empty", self.skip_if_empty, True) and not summary.changes
        if not errors:
            if can_skip:
                raise AirflowSkipException(f"None of {len(summary.tables)} table(s) has changed")
            return
        task_instance: Any = context["ti"]
        is_retryable = any(map(_is_retryable, summary.errors.values()))
        if is_retryable and task_instance.try_number <= task_instance.max_tries:
            raise AirflowException(_format_table_errors(errors))
        if can_skip:
            raise AirflowFailException(_format_table_errors(errors))
        if not self._list_errors_tasks():
            raise AirflowFailException(
                f"{_format_table_errors(errors)}\n\nThe other tables were delivered, but Airflow "
                "emits their events only when this task succeeds. Add a downstream "
                "PaimonPipelineErrorsOperator, which then fails in its place."
            )

    def _resolve_addresses(
        self, summary: PipelineSummary, destinations: TableDestinations
    ) -> dict[str, Address | None]:
        """A table whose address fails moves to `summary.errors`, and its event to a later run."""
        from paimon_sync.pipeline.worker import to_paimon_error

        addresses = {}
        for table in list(summary.changes):
            try:
                addresses[table] = destinations.get_address(split_branch(table)[0])
            except Exception as error:
                summary.errors.setdefault(table, to_paimon_error(error, table, self.stream))
                summary.tables.pop(table, None)
                del summary.changes[table]
        return addresses

    def _send_metrics(self, pipeline: Pipeline, summary: PipelineSummary) -> None:
        if not has_metrics_backend():
            return
        unfinished_tables = set(summary.errors)
        for table in summary.errors:
            self.get_metrics(table).record_failure()
        for table, table_summary in summary.tables.items():
            if table_summary.caught_up:
                self.get_metrics(table).record_caught_up()
            else:
                unfinished_tables.add(table)
        statuses = pipeline._map_streams(unfinished_tables, lambda _, stream: stream.status())
        for table, status in statuses.items():
            self.get_metrics(table).record_status(status)

    def _report_changes(
        self,
        context: Context,
        pipeline: Pipeline,
        summary: PipelineSummary,
        addresses: Mapping[str, Address | None],
    ) -> dict[str, dict[str, Any]]:
        """Add each changed table's event and lineage, and return the events' extras."""
        from paimon_sync.stream import Summary

        streams = pipeline._map_streams(summary.changes, lambda _, stream: stream)
        extras = {}
        for table, changes in sorted(summary.changes.items()):
            table_summary = summary.tables.get(table) or Summary(table, self.stream)
            table_summary.include_unreported(changes)
            extras[table] = build_event_extra(table_summary) | {"table": table}
            address = addresses[table]
            default_name = address.uri if address else f"{self.stream}/{table}"
            asset_name = self._format_asset_name(table) or default_name
            add_alias_events(context, self.outlets, asset_name, extras[table])
            if stream := streams.get(table):
                self._lineage.append(TableLineage(stream, address, changes.rows))
        return extras

    def _format_asset_name(self, label: str) -> str | None:
        pattern: str | None = normalize_templated(self.asset_name)
        database, table = split_database(label)
        try:
            return pattern and pattern.format(database=database, table=table)
        except LookupError, ValueError, AttributeError:
            raise InvalidArgument(
                f"asset_name is {pattern!r}, expected no placeholder but {{database}} and {{table}}"
            ) from None

    def _list_errors_tasks(self) -> list[Any]:
        # The Dag's own task has the dependencies, which an instance of a mapped task lacks.
        task = self.dag.task_dict.get(self.task_id) if self.get_dag() else None
        downstream = task.downstream_list if task else ()
        return [other for other in downstream if isinstance(other, PaimonPipelineErrorsOperator)]

    def _signal_errors_task(self, context: Context, errors: Mapping[str, str]) -> None:
        if not (tasks := self._list_errors_tasks()):
            return
        if errors:
            context["ti"].xcom_push(_ERRORS_XCOM_KEY, errors)
        elif not self.dag.task_dict[self.task_id].is_mapped:
            # The scheduler skips these on reading the XCom, so they start no process. A skip would
            # spread to downstream tasks, such as those that follow a task group with the operator.
            task_ids = [
                task.task_id
                for task in tasks
                if len(task.upstream_task_ids) == 1 and not task.downstream_task_ids
            ]
            context["ti"].xcom_push(XCOM_SKIPMIXIN_KEY, {XCOM_SKIPMIXIN_SKIPPED: task_ids})


class PaimonPipelineErrorsOperator(BaseOperator):
    """Fails if a table failed in a `PaimonPipelineOperator` directly upstream.

    That operator adds one itself, except through ``partial`` and ``expand``.
    """

    ui_color = PaimonOperator.ui_color

    def __init__(self, **kwargs: Any) -> None:
        # A group with no change is skipped, which must not skip the report of another's errors.
        kwargs["trigger_rule"] = "none_failed_min_one_success"
        super().__init__(**kwargs)

    def execute(self, context: Context) -> None:
        task_instance: Any = context["ti"]
        # Inside a mapped task group, only the upstream instance of the same index is this one's.
        map_index = task_instance.map_index
        scope = {} if map_index is None or map_index < 0 else {"map_indexes": map_index}
        errors: dict[str, str] = {}
        for task_id in sorted(self.upstream_task_ids):
            pulled = task_instance.xcom_pull(task_id, key=_ERRORS_XCOM_KEY, **scope)
            for group_errors in [pulled] if isinstance(pulled, Mapping) else pulled or ():
                errors |= group_errors or {}
        if errors:
            raise AirflowFailException(_format_table_errors(errors))


def build_paimon_pipeline_tasks(group_id: str, *, group_count: int, **arguments: Any) -> TaskGroup:
    """Build a task group that spreads a pipeline's tables over mapped tasks, by their names' hash.

    :param group_id: The task group's id.
    :param group_count: The number of mapped ``deliver`` tasks. One ``errors`` task follows them.
    :param arguments: Those of `PaimonPipelineOperator`.
    :return: The task group.
    :raises InvalidArgument: `group_count` is not an integer from 1 to 1,024.
    """
    group_count = parse_count("group_count", group_count, _MAX_GROUP_COUNT)
    with TaskGroup(group_id, ui_color=PaimonOperator.ui_color) as group:
        outlets = [*arguments.pop("outlets", ())]
        if not any(isinstance(outlet, AssetAlias) for outlet in outlets):
            outlets.append(_build_default_alias(group.dag_id, group.group_id))
        deliver = PaimonPipelineOperator.partial(
            task_id="deliver", group_count=group_count, outlets=outlets, **arguments
        ).expand(group_index=list(range(group_count)))
        deliver >> PaimonPipelineErrorsOperator(task_id="errors")
    return group


def _build_default_alias(dag_id: str, task_id: str | None) -> AssetAlias:
    return AssetAlias(f"paimon:{dag_id}.{task_id}")


def _is_retryable(error: PaimonError) -> bool:
    """As for one table, Airflow also retries the exception of a user's transform or sink."""
    is_wrapper = type(error) is PaimonError and not isinstance(error.__cause__, PaimonError | None)
    return error.retryable or is_wrapper


def _format_table_errors(errors: Mapping[str, str]) -> str:
    tables = sorted(errors)
    lines = [f"{len(tables)} table(s) failed: {', '.join(tables)}"]
    lines += [f"{table}: {errors[table]}" for table in tables[:_MAX_NAMED_TABLES]]
    return "\n\n".join(lines)
