"""Invalidation tests: a job reruns only if a dependency of its mapper changed, and logs which one."""

import random
import shutil
from pathlib import Path

import pytest

from tests.dependencies.change_cases import CASES
from tests.project import INLINE

INPUT_TEXT = "a\nb\nc\n"


@pytest.mark.parametrize("name", CASES)
def test_changed_dependency_reruns_all_dependent_partitions(name, project):
    if name == "C extension" and not shutil.which("gcc"):
        pytest.skip("gcc is required to compile the extension")
    case = CASES[name]
    project.write_file("in.txt", INPUT_TEXT)
    case.prepare(project, 1)
    assert project.run_and_count_commits("MapperJob", *INLINE) == {"map": 3}
    assert project.read_output_lines() == ["1"] * 3
    assert project.run_and_count_commits("MapperJob", *INLINE) == {}
    case.prepare(project, 2)
    assert project.run_and_count_commits("MapperJob", *INLINE) == {"map": 3}
    assert project.read_output_lines() == ["2"] * 3
    assert case.expected_reason in project.output.partition("partitions,")[2].partition("\n")[0]


@pytest.mark.parametrize("seed", [0, 3])
def test_incremental_run_after_random_changes_equals_clean_run(seed, project):
    rng = random.Random(seed)
    code_version, scheduler = ["1", None][seed % 2], [INLINE, ()][seed // 2 % 2]
    case_names = [
        name for name, case in CASES.items() if name != "C extension" and not (code_version and case.is_code_change)
    ]
    case = CASES[rng.choice(case_names)]
    arguments = ["MapperJob", *scheduler, "--mrflow-keep-artifacts", rng.choice(["true", "true", "false"])]
    project.write_file("in.txt", INPUT_TEXT)
    case.prepare(project, 1, code_version)
    project.run_mrflow("run", *arguments)
    for version in 2, rng.choice([1, 2]):
        case.prepare(project, version, code_version)
        match rng.randrange(4):
            case 0:
                project.write_file("in.txt", INPUT_TEXT + "d\n" * version)
            case 1:
                shutil.rmtree(".mrflow")
        project.run_mrflow("run", *arguments)
        assert set(project.read_output_lines()) == {str(version)}
    assert "up to date" in project.run_mrflow("run", *arguments)
    incremental_lines = project.read_output_lines()
    shutil.rmtree("out")
    project.run_mrflow("run", *arguments, "--mrflow-work-dir", "clean_work")
    assert incremental_lines == project.read_output_lines() and len(incremental_lines) == len(
        Path("in.txt").read_text().split()
    )
