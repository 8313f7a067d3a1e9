"""Sampling the cases of slow tests, which keeps CI within its time limit."""

import os
from collections import defaultdict
from zlib import crc32

# CI runs one in this many of each test's parameter sets.
STEPS_BY_TEST = {
    "test_abandon_then_remedy_of_verify_ends_with_equal_destination": 2,
    "test_batch_after_loss_is_rejected_until_resync": 2,
    "test_batch_failing_at_each_step_delivers_each_row_once": 4,
    "test_begin_corrupt_destination_blocks_until_resync": 2,
    "test_changes_with_filter_and_columns_match_all_changes": 2,
    "test_deliver_behind_round_robin_proxy_waits_or_succeeds": 2,
    "test_deliver_crash_at_any_statement_stores_each_row_once": 4,
    "test_deliver_failover_to_lagging_replica_waits": 2,
    "test_deliver_load_overwrite_and_resync_never_show_an_empty_table": 2,
    "test_deliver_stalled_runner_resumes_at_any_statement_changes_nothing": 3,
    "test_destination_that_needs_compaction_shows_each_batch_at_once": 2,
    "test_initial_load_failing_at_each_step_delivers_each_row_once": 2,
    "test_lts_server_follows_every_change": 2,
    "test_mirror_after_each_commit_matches_java_scan": 3,
    "test_mirror_java_history_matches_latest_scan": 4,
    "test_mirror_matches_java_scan_after_consumed_snapshots_expire": 2,
    "test_mirror_of_extended_table_matches_java_scan": 2,
    "test_publish_on_s3_after_stale_create_delivers_once": 2,
    "test_publish_two_concurrent_cursor_stores_reports_duplicates": 2,
    "test_publish_two_concurrent_runners_commit_batch_once": 3,
    "test_read_with_corrupt_metadata_raises_paimon_error_or_succeeds": 2,
    "test_repair_killed_at_each_step_is_applied_once": 2,
    "test_scan_with_filter_and_columns_matches_full_scan": 2,
    "test_stream_equal_sequence_numbers_equals_scan": 2,
    "test_stream_two_interleaved_writers_equals_scan": 3,
    "test_stream_with_limits_columns_and_filter_matches_java_scan": 3,
    "test_sync_commit_first_continues": 4,
    "test_sync_format_2_finishes_and_continues": 2,
    "test_sync_idle_run_first_continues": 4,
    "test_sync_unfinished_work_finishes_and_continues": 3,
}


def is_exhaustive_run():
    return bool(os.environ.get("PAIMON_SYNC_EXHAUSTIVE"))


def sample_cases(cases, step):
    """Return every `step`-th case, or all of them in an exhaustive run."""
    return list(cases)[:: 1 if is_exhaustive_run() else step]


def list_unsampled_items(items):
    """Return the collected tests that `STEPS_BY_TEST` leaves out."""
    items_by_test = defaultdict(list)
    for item in items:
        items_by_test[item.path, item.originalname].append(item)
    unsampled_items = []
    for (_, name), test_items in items_by_test.items():
        # In collection order, a step could miss one value of a parameter entirely.
        test_items.sort(key=lambda item: crc32(item.name.encode()))
        sampled_items = set(sample_cases(test_items, STEPS_BY_TEST.get(name, 1)))
        unsampled_items += [item for item in test_items if item not in sampled_items]
    return unsampled_items
