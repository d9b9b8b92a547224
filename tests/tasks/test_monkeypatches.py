"""Checks that the installed Luigi has every private API that mrflow uses."""

import inspect
import re

import luigi
import luigi.worker
from luigi.setup_logging import InterfaceLogging

from mrflow.fingerprint.normalizers import RUN_STATE_ATTRIBUTES
from mrflow.tasks import monkeypatches
from tests.project import ROOT


class EmptyTask(luigi.WrapperTask):
    pass


def test_luigi_attributes_excluded_from_fingerprints_exist():
    assert set(vars(EmptyTask())) - RUN_STATE_ATTRIBUTES == set(monkeypatches.TASK_IDENTITY_ATTRIBUTES)
    assert "_namespace_at_class_time" in vars(EmptyTask)
    assert all(
        name in inspect.getsource(luigi.task) + inspect.getsource(luigi.task_register)
        for name in monkeypatches.LUIGI_CLASS_ATTRIBUTES
    )


def test_patched_luigi_methods_and_flags_exist():
    assert "self._warn_on_wrong_param_types()" in inspect.getsource(luigi.Task)
    assert "task_process.use_multiprocessing" in inspect.getsource(luigi.worker.Worker._run_task)
    assert "self._create_task_process(task)" in inspect.getsource(luigi.worker.Worker._run_task)
    assert "cls._configured" in inspect.getsource(InterfaceLogging.setup)


def test_execution_summary_and_parser_apis_work():
    worker = luigi.build([EmptyTask()], local_scheduler=True, detailed_summary=True).worker
    outcomes = monkeypatches.get_tasks_by_status(worker)
    assert outcomes["already_done"] == {EmptyTask()}
    assert {"completed", "failed", "scheduling_error", "still_pending_ext", "run_by_other_worker"} <= outcomes.keys()
    assert monkeypatches.build_global_parser().parse_args(["--module", "jobs"]).core_module == "jobs"


def test_private_luigi_names_appear_only_in_monkeypatches():
    private_names = re.compile(r"\b(_Task__hash|_summary_dict|_build_parser|_configured|_warn_on_wrong_param_types)\b")
    matching_files = [path.name for path in (ROOT / "mrflow").rglob("*.py") if private_names.search(path.read_text())]
    assert matching_files == ["monkeypatches.py"]
