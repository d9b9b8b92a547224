"""Hints that name the `Dataset` equivalent of each unsupported PySpark RDD method."""

import re

_METHODS_BY_HINT = {
    "persist()": "cache checkpoint local_checkpoint",
    'join(other, how="left")': "left_outer_join",
    'join(other, how="right")': "right_outer_join",
    'join(other, how="full")': "full_outer_join",
    "cogroup": "group_with",
    "group_by_key(sort_values=...)": "repartition_and_sort_within_partitions",
    "map_partitions_with_index": "map_partitions_with_split",
    "reduce": "tree_reduce",
    "aggregate": "tree_aggregate",
    "reduce_by_key(...).collect_as_map()": "reduce_by_key_locally",
    "count": "count_approx",
    "sum": "sum_approx",
    "mean": "mean_approx",
    "distinct().count()": "count_approx_distinct",
    "collect": "collect_with_job_group",
    "explain()": "to_debug_string",
    "to_table()": "to_df",
    'write(mrflow.DatasetTarget(path, "text")), or return it from flow()': "save_as_text_file",
    'write(mrflow.DatasetTarget(path, "records")), or return it from flow()': "save_as_pickle_file",
    'write(mrflow.DatasetTarget(path, "parquet")) or foreach_partition': "save_as_sequence_file save_as_hadoop_file "
    "save_as_hadoop_dataset save_as_new_api_hadoop_file save_as_new_api_hadoop_dataset",
    "nothing: `mrflow gc` removes unreferenced artifacts": "unpersist clean_shuffle_dependencies",
    "nothing: `mrflow status` shows materialized steps": "is_checkpointed is_locally_checkpointed "
    "get_checkpoint_file get_storage_level",
    "nothing: a step is named after its position in the flow": "id name set_name",
    "nothing: the settings and Luigi's resources replace it": "context barrier with_resources get_resource_profile",
}
_HINTS_BY_METHOD = {name: hint for hint, names in _METHODS_BY_HINT.items() for name in names.split()}


def get_method_hint(name: str, methods: list[str]) -> str:
    """Return the hint for the missing attribute `name`, given the existing `methods`. There is no fuzzy matching."""
    snake_case = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    hint = snake_case if snake_case in methods else _HINTS_BY_METHOD.get(snake_case)
    return f"Use {hint}." if hint else "The API page of the documentation lists its methods."
