"""The definitions that the component builds."""

from contextlib import closing
from pathlib import Path
from typing import Any

import dagster as dg

from dagster_paimon.assets import RUN_ARGUMENTS
from dagster_paimon.checks import build_check_specs, list_check_names, parse_check_settings
from dagster_paimon.component.attributes import (
    DestinationVariables,
    PaimonSyncAttributes,
    TranslationVariables,
    YamlOptions,
)
from dagster_paimon.component.pipeline_run import PipelineRun, PipelineSettings, PipelineTable
from dagster_paimon.component.scaffolder import PaimonSyncScaffolder
from dagster_paimon.destinations import SinkDestination
from dagster_paimon.internals import DefinitionsLoadContext, DefsStateConfig
from dagster_paimon.lag_sensor import build_paimon_lag_sensor
from dagster_paimon.metadata import build_destination_metadata, get_destination_names
from dagster_paimon.names import to_asset_key, to_identifier
from dagster_paimon.recovery import build_paimon_recovery_jobs
from dagster_paimon.resource import PaimonResource
from dagster_paimon.snapshot_sensor import build_paimon_snapshot_sensor
from dagster_paimon.specs import DiscoveredTables, build_asset_specs, discover_tables
from dagster_paimon.stream_spec import StreamSpec
from paimon_sync import sinks
from paimon_sync.config.identifier import split_branch, split_database
from paimon_sync.config.stream_options import STREAM_ARGUMENTS
from paimon_sync.config.values import parse_count, parse_seconds
from paimon_sync.errors import InvalidArgument

_LIMIT_ARGUMENTS = ("max_workers", "max_memory", "batch_timeout")
_TABLE_ARGUMENTS = ("sink", "on_dropped_table", *STREAM_ARGUMENTS)
_JOB_DESCRIPTIONS = {
    "sync": "Deliver the new commits of the selected tables.",
    "checks": "Check each stream's lag, and count its destination's rows.",
    "values": "Verify every value in each destination.",
}


@dg.scaffold_with(PaimonSyncScaffolder)
class PaimonSyncComponent(PaimonSyncAttributes, dg.StateBackedComponent, dg.Resolvable):
    """Sync Paimon tables to a sink: assets, sensors, checks and recovery jobs.

    One run delivers every table that is behind, as a `paimon_sync.Pipeline`.
    """

    @property
    def defs_state_config(self) -> DefsStateConfig:
        return DefsStateConfig.from_args(self.defs_state, f"PaimonSyncComponent[{self._name}]")

    def write_state_to_path(self, state_path: Path) -> None:
        discovered_tables = discover_tables(self._create_resource(), self.tables, self.exclude)
        state_path.write_text(dg.serialize_value(discovered_tables), encoding="utf-8")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        self._validate_limits()
        # In a script or a test no load context is set, and the discovery would be lost with it.
        DefinitionsLoadContext.set(DefinitionsLoadContext.get())
        return super().build_defs(context)

    def build_defs_from_state(
        self, context: dg.ComponentLoadContext, state_path: Path | None
    ) -> dg.Definitions:
        if state_path is None:
            hint = "run `dg utils refresh-defs-state`"
            dg.get_dagster_logger().warning(f"{self.stream} has no discovered tables yet: {hint}")
            return dg.Definitions()
        discovered_tables: Any = dg.deserialize_value(state_path.read_text(encoding="utf-8"))
        if not discovered_tables:
            raise InvalidArgument(f"exclude is {self.exclude!r}, which leaves no table to sync")
        assets = self._build_assets(discovered_tables)
        lag_sensor = build_paimon_lag_sensor(
            assets,
            job=self._build_job("sync", dg.AssetSelection.assets(assets).without_checks()),
            # The step reports the checks anyway. Planning them costs two more events for each.
            run_checks=False,
            **self._get_attributes("min_interval", "retry_after"),
            **self._build_sensor_arguments("lag_sensor"),
        )
        # The UI shows a configured resource's values, and YAML has filled the secrets in.
        resource = dg.ResourceDefinition(
            lambda _: self._create_resource(), description="Paimon catalog"
        )
        pipeline = dg.Definitions(
            assets=[assets],
            sensors=[lag_sensor],
            schedules=self._build_check_schedules(assets),
            jobs=build_paimon_recovery_jobs(assets, prefix=self._name),
            resources={self._resource_key: resource},
        )
        return dg.Definitions.merge(pipeline, self._build_table_definitions(discovered_tables))

    @property
    def _name(self) -> str:
        return to_identifier(self.stream)

    @property
    def _resource_key(self) -> str:
        return f"paimon_{self._name}"

    def _validate_limits(self) -> None:
        """Reject now what otherwise only a run would."""
        from paimon_sync.pipeline.pipeline import parse_limits

        parse_limits(**self._get_attributes(*_LIMIT_ARGUMENTS))
        if self.time_limit is not None:
            parse_seconds("time_limit", self.time_limit)
        if self.max_batches is not None:
            parse_count("max_batches", self.max_batches)

    def _create_resource(self) -> PaimonResource:
        return PaimonResource(
            **self._get_attributes("warehouse", "metastore", "uri", "store"),
            options=_to_string_options(self.options),
            storage_options=_to_string_options(self.storage_options),
        )

    def _build_assets(self, discovered_tables: DiscoveredTables) -> dg.AssetsDefinition:
        from paimon_sync.pipeline.arguments import TableArguments

        defaults = self._get_attributes(*_TABLE_ARGUMENTS)
        arguments = TableArguments(defaults, self.overrides)
        tables = []
        asset_specs = []
        for name, details in discovered_tables.items():
            resolved = arguments.resolve_arguments(split_branch(name)[0])
            spec = StreamSpec(
                name,
                self.stream,
                self._resource_key,
                SinkDestination(resolved["sink"]),
                {key: value for key, value in resolved.items() if key in STREAM_ARGUMENTS},
                is_pipeline_member=True,
            )
            table_key = to_asset_key(name).with_prefix(self.table_key_prefix)
            asset_spec = self._build_asset_spec(spec, table_key, _has_primary_key(details))
            asset_specs.append(asset_spec)
            check_names = list_check_names(
                spec, row_count=self.row_count is not False, values=bool(self.values_schedule)
            )
            tables.append(PipelineTable(asset_spec.key, table_key, spec, check_names))
        _validate_distinct_keys(tables)
        settings = PipelineSettings(
            tables,
            self._get_attributes(*_TABLE_ARGUMENTS, *_LIMIT_ARGUMENTS, "overrides"),
            self._get_attributes(*RUN_ARGUMENTS),
            parse_check_settings(**self._get_attributes("max_lag", "min_time_to_expiry")),
        )

        @dg.multi_asset(
            # An op's name must differ from every job's, and from Dagster's reserved words.
            name=f"{self._name}_sync_op",
            **_build_output_arguments(asset_specs),
            check_specs=[
                check_spec
                for table in tables
                for check_spec in build_check_specs(table.asset_key, table.check_names)
            ],
            can_subset=True,
            required_resource_keys={self._resource_key},
            pool=self.pool,
        )
        def sync_tables(context):  # type: ignore[no-untyped-def]
            yield from PipelineRun(context, settings).iter_events()

        return sync_tables

    def _build_asset_spec(
        self, spec: StreamSpec, table_key: dg.AssetKey, has_primary_key: bool
    ) -> dg.AssetSpec:
        sink_spec: Any = spec.destination.source  # type: ignore[union-attr]
        table_name = split_branch(spec.table)[0]
        is_keyed_mirror = has_primary_key and spec.is_mirror
        with closing(sinks.open_sink(sink_spec, table_name)) as sink:
            names = get_destination_names(sink, is_keyed_mirror=is_keyed_mirror)
        sink_type = sinks.get_sink_type(sink_spec)
        key = dg.AssetKey(list(map(to_identifier, to_asset_key(spec.table).path)))
        asset_spec = dg.AssetSpec(
            key.with_prefix(self._name if self.key_prefix is None else self.key_prefix),
            description=f"Synced from `{spec.table}`.",
            group_name=self._name,
            kinds={to_identifier(sink_type)},
            metadata={"dagster/storage_kind": sink_type, **build_destination_metadata(names)},
        )
        if self.translation:
            database, table = split_database(table_name)
            destination = DestinationVariables()
            if names:
                destination = DestinationVariables(*names, names.view or names.table)
            variables = TranslationVariables(database or "", table, destination)
            asset_spec = self.translation(asset_spec, variables)
            if "None" in asset_spec.key.path and "None" not in (*key.path, *destination):
                raise InvalidArgument(
                    f"translation gives {spec.table} the asset key "
                    f"{asset_spec.key.to_user_string()}, because its sink lacks one of the names",
                    remedy="Add a fallback, as in {{ destination.database or database }}.",
                )
        if asset_spec.partitions_def:
            raise InvalidArgument("translation must not set partitions_def: a run syncs all rows")
        # A translation cannot remove what the run depends on.
        return asset_spec.merge_attributes(deps=[table_key], metadata=spec.to_metadata())

    def _build_table_definitions(self, discovered_tables: DiscoveredTables) -> dg.Definitions:
        if not self.table_assets:
            return dg.Definitions()
        specs = build_asset_specs(discovered_tables, self.table_key_prefix)
        sensor = build_paimon_snapshot_sensor(
            specs,
            resource_key=self._resource_key,
            **self._build_sensor_arguments("snapshot_sensor"),
        )
        return dg.Definitions(assets=specs, sensors=[sensor])

    def _build_check_schedules(self, assets: dg.AssetsDefinition) -> list[dg.ScheduleDefinition]:
        values_keys = {key for key in assets.check_keys if key.name == "values"}
        other_keys = set(assets.check_keys) - values_keys
        schedules = [self._build_check_schedule("checks", other_keys, self.check_schedule)]
        if self.values_schedule and values_keys:
            schedules.append(
                self._build_check_schedule("values", values_keys, self.values_schedule)
            )
        return schedules

    def _build_check_schedule(
        self, role: str, keys: set[dg.AssetCheckKey], cron_schedule: str
    ) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            job=self._build_job(role, dg.AssetSelection.checks(*keys)),
            cron_schedule=cron_schedule,
            default_status=dg.DefaultScheduleStatus[self.default_status],
        )

    def _build_job(self, role: str, selection: dg.AssetSelection) -> Any:
        # The job has one step, for which a further process would only load the code again.
        return dg.define_asset_job(
            f"{self._name}_{role}",
            selection,
            description=_JOB_DESCRIPTIONS[role],
            executor_def=dg.in_process_executor,
        )

    def _build_sensor_arguments(self, role: str) -> dict[str, Any]:
        return self._get_attributes("minimum_interval_seconds") | {
            "name": f"{self._name}_{role}",
            "default_status": dg.DefaultSensorStatus[self.default_status],
        }


def _build_output_arguments(specs: list[dg.AssetSpec]) -> dict[str, Any]:
    """Build the arguments that replace `specs` in `@multi_asset`.

    With `specs`, Dagster gives the table `a_values` the same output as the check `values` of `a`.
    """
    specs_by_output = {f"{to_identifier('__'.join(spec.key.path))}_out": spec for spec in specs}
    upstream_keys = {
        name: {dep.asset_key for dep in spec.deps} for name, spec in specs_by_output.items()
    }
    return {
        "outs": {
            name: dg.AssetOut.from_spec(
                spec.replace_attributes(deps=[]), dagster_type=dg.Nothing, is_required=False
            )
            for name, spec in specs_by_output.items()
        },
        "internal_asset_deps": upstream_keys,
        "deps": sorted(set().union(*upstream_keys.values()) - {spec.key for spec in specs}),
    }


def _has_primary_key(details: Any) -> bool:
    schema: dg.TableSchema | None = details.get("columns")
    return bool(schema and any("primary_key" in column.tags for column in schema.columns))


def _validate_distinct_keys(tables: list[PipelineTable]) -> None:
    owners = {table.table_key: f"the Paimon table {table.spec.table}" for table in tables}
    for key, _, spec, _ in tables:
        if key in owners:
            raise InvalidArgument(
                f"The destination of {spec.table} has the asset key {key.to_user_string()}, "
                f"and so has {owners[key]}",
                remedy="Set table_key_prefix, such as `paimon`, and give each destination its own "
                "key in `translation`.",
            )
        owners[key] = f"the destination of {spec.table}"


def _to_string_options(options: YamlOptions) -> dict[str, str]:
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
    }
