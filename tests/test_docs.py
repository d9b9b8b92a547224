import doctest
import importlib
import pkgutil
import re
import shlex
import subprocess
import sys
from typing import is_typeddict

import polars as pl
import pytest

import mrflow
from mrflow.api import reader_options
from mrflow.api.table import Cogroups, GroupBy
from mrflow.cli.commands import SUBCOMMANDS
from mrflow.tasks.config import mrflow as config_section
from tests.project import INLINE, ROOT

README = ROOT / "README.md"
TABLES_PAGE = ROOT / "docs/tables.md"
TUTORIAL_PAGE = ROOT / "docs/tutorial.md"
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
ALL_PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL_PAGES]
TABLE_EXAMPLE_JOBS = {"Spend": README, "SpendInSql": README, "SpendByCountry": TABLES_PAGE}


def extract_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def extract_example_source(page):
    return "\n\n".join(extract_code_blocks(page))


def extract_transcript(page):
    """Return the (command, expected output) pairs of the `console` blocks of `page`."""
    transcript = "".join(re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL))
    return [entry.split("\n", 1) for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]


def mask_durations(output):
    return re.sub(r"\d+(\.\d+)? s\b", "N s", output)


def list_public_members(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


def find_undocumented_names(names, text):
    return [name for name in names if not re.search(rf"[`.]{name}\b", text)]


def write_table_example_inputs(project):
    """Write the same orders as two CSV files to join, and as one Parquet file that includes the country."""
    customers = pl.DataFrame({"id": [1, 2, 3], "country": ["FR", "US", "US"]})
    orders = pl.DataFrame(
        {"customer": [1, 1, 2, 3], "status": ["paid", "refunded", "paid", "paid"], "cents": [100, 900, 200, 300]}
    )
    customers.write_csv(project.directory / "customers.csv")
    orders.write_csv(project.directory / "orders.csv")
    (project.directory / "orders").mkdir()
    orders.join(customers, left_on="customer", right_on="id").write_parquet(project.directory / "orders/0.parquet")


@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if extract_code_blocks(page)], ids=lambda page: page.name
)
def test_page_examples_run(page, project):
    project.write_file("luigi.cfg", "[mrflow]\nscheduler=inline\n")
    project.write_file("page.py", extract_example_source(page) + "\nprint('examples finished')\n")
    assert "examples finished" in project.run_python("page.py")


def test_readme_job_runs_with_documented_command(project):
    project.write_file("jobs.py", extract_example_source(README))
    command = re.search(r"run `mrflow (run .*?)`", README.read_text())[1]
    assert "WordCount finished" in project.run_python("-m", "mrflow", *command.replace("'", "").split())
    assert "yield\t2" in project.read_output_lines("output/counts/py")


@pytest.mark.parametrize("job_name", TABLE_EXAMPLE_JOBS)
def test_table_example_job_writes_expected_rows(job_name, project):
    write_table_example_inputs(project)
    project.write_file("jobs.py", extract_example_source(TABLE_EXAMPLE_JOBS[job_name]))
    project.run_mrflow("run", job_name, *INLINE)
    rows = pl.read_parquet(project.directory / "output/spend/part-*.parquet").select("country", "cents").rows()
    if job_name != "SpendByCountry":  # This job does not sort, so its row order is unspecified.
        rows.sort(reverse=True)
    assert rows == [("US", 500), ("FR", 100)]


def test_tutorial_commands_print_documented_output(project):
    project.write_file("jobs.py", extract_example_source(TUTORIAL_PAGE))
    checker = doctest.OutputChecker()
    run_statuses = []
    for command, expected_output in extract_transcript(TUTORIAL_PAGE):
        shell_command = re.sub(r"^mrflow ", lambda _: f"{shlex.quote(sys.executable)} -m mrflow ", command)
        process = subprocess.run(
            shell_command,
            shell=True,
            cwd=project.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        is_match = checker.check_output(
            mask_durations(expected_output), mask_durations(process.stdout), doctest.ELLIPSIS
        )
        assert is_match, f"$ {command}\n{process.stdout}"
        if command.startswith("mrflow run "):
            run_statuses.append(process.returncode)
        else:
            assert process.returncode == 0, command
    assert run_statuses == [1, 0, 0, 0]
    assert project.read_output_lines("output/revenue/2026-11-01") == ["DE\t3500", "FR\t1500", "US\t1250"]


def test_reference_lists_every_public_name_and_option_class():
    identifiers = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    option_classes = filter(is_typeddict, vars(reader_options).values())
    expected_identifiers = {f"mrflow.{name}" for name in mrflow.__all__}
    expected_identifiers |= {f"{cls.__module__}.{cls.__name__}" for cls in option_classes}
    assert expected_identifiers - set(identifiers) == set()


def test_every_table_example_job_is_tested():
    documented_jobs = {
        (job_name, page)
        for page in ALL_PAGES
        for block in extract_code_blocks(page)
        if re.search(r"\.(scan\w*|from_frame|to_table)\(", block)
        for job_name in re.findall(r"class (\w+)\((?:mrflow\.Job|Spend)\)", block)
    }
    assert documented_jobs == set(TABLE_EXAMPLE_JOBS.items())


def test_relative_links_resolve():
    links = [(page, link) for page in ALL_PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_manual_documents_every_name_setting_and_option():
    manual = "".join(page.read_text() for page in ALL_PAGES if page.name != "reference.md")
    options = [flag for subcommand in SUBCOMMANDS.values() for flag in [subcommand.name, *subcommand.options]]
    names = [*mrflow.__all__, *list_public_members(mrflow.Dataset), *config_section.get_param_names(), *options]
    assert find_undocumented_names(names, manual) == []


@pytest.mark.parametrize("cls", [mrflow.Table, GroupBy, Cogroups])
def test_manual_documents_every_table_method(cls):
    # Only tables.md is searched, because other pages document Dataset methods with the same names.
    methods = list_public_members(cls)
    assert methods and find_undocumented_names(methods, TABLES_PAGE.read_text()) == []


@pytest.mark.slow
def test_docstring_examples_pass():
    modules = pkgutil.walk_packages(mrflow.__path__, "mrflow.")
    module_names = [module.name for module in modules if "__main__" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in module_names]
    assert sum(result.attempted for result in results) > 0 == sum(result.failed for result in results)
