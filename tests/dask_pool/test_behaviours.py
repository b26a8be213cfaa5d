"""The local pool's behaviour tests. Collected here, they get a home that sends its runs to the cluster."""

# ruff: noqa: F401
from jobs.test_bodies import (
    test_a_failing_callback_neither_changes_nor_repeats_the_run,
    test_a_pause_waits_for_a_write_to_end,
    test_a_payload_keeps_a_watermark_and_the_run_sees_its_slot,
    test_an_edited_helper_takes_effect_at_the_next_run,
    test_endless_printing_keeps_head_and_tail,
    test_exactly_one_of_many_racing_runs_reschedules,
    test_failures_are_distinct_and_each_reaches_the_callback,
    test_fast_runs_do_not_wait_behind_a_slow_one_of_their_batch,
    test_files_as_jobs,
    test_pause_stops_the_body_and_resume_continues_it,
    test_paused_time_does_not_count_toward_a_timeout,
    test_the_entire_process_tree_is_killed,
    test_the_log_has_python_and_native_output_in_order,
    test_values_come_back_as_they_were_and_tables_without_pickle,
    test_waiting_for_children_does_not_deadlock,
)
from jobs.test_provenance import (
    test_a_comparison_shows_a_change_of_a_module_and_of_the_work_tree,
    test_a_run_records_its_tables_results_and_modules,
)
from jobs.test_script_jobs import test_jobs_submit_jobs_and_return_tables, test_the_handle_in_a_script
