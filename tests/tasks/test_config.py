import pytest

from mrflow.errors import UsageError
from mrflow.tasks.config import load_settings


def test_job_settings_override_configuration(settings):
    settings(memory="1GiB", retries=7, keep_artifacts="false")
    loaded = load_settings({"retries": 0, "split_size": "1.5 kb"})
    assert (loaded.memory, loaded.retries, loaded.split_size, loaded.keep_artifacts) == (2**30, 0, 1500, False)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"memroy": 1}, "unknown setting 'memroy'"),
        ({"memory": "lots"}, "expected a size such as 64MB"),
        ({"merge_factor": 1}, "the minimum is 2"),
        ({"work_dir": "nowhere://x"}, "Cannot open nowhere://x"),
    ],
)
def test_invalid_setting_raises_usage_error(overrides, expected):
    with pytest.raises(UsageError, match=expected):
        load_settings(overrides)
