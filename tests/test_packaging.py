"""What the package promises about itself. .ci/newcomer.py installs and runs the wheel."""

import re
import tomllib

import pytest
import ray
from packaging.requirements import Requirement

import dist_specdec
from dist_specdec.runtime.ray import private
from tests.support import GEMMA, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OPTIONAL = EXTRAS["serve"] + EXTRAS["plot"] + EXTRAS["parquet"]
RUNTIME = [Requirement(each) for each in PROJECT["dependencies"] + OPTIONAL]


def test_the_version_is_the_wheels():
    assert dist_specdec.__version__ == PROJECT["version"]


def test_the_public_names_are_these_and_are_documented():
    errors = ["CheckpointError", "ConfigError", "EngineError", "QueueFullError", "RequestError"]
    types = ["Delta", "DraftRequest", "Engine", "Error", "Result", "Translation"]
    assert set(dist_specdec.__all__) == {*errors, *types, "__version__", "connect", "start"}
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in dist_specdec.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


def test_the_handles_methods_are_these_and_are_documented():
    generating = {"generate", "agenerate", "stream", "astream", "generate_many", "live"}
    methods = {name for name in vars(dist_specdec.Engine) if not name.startswith("_")}
    assert methods == {*generating, "update_weights", "status", "close"}
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in methods if f"`{name}" not in page] == []


@pytest.mark.parametrize("requirement", RUNTIME, ids=lambda requirement: requirement.name)
def test_every_runtime_dependency_has_a_floor_and_a_ceiling(requirement):
    assert {bound.operator for bound in requirement.specifier} == {">=", "<"}


def test_rays_range_is_the_release_whose_private_names_are_known():
    (allowed,) = (each.specifier for each in RUNTIME if each.name == "ray")
    major, minor = map(int, private.TESTED_RELEASE.split("."))
    assert [f"{major}.{minor + step}.0" in allowed for step in (-1, 0, 1)] == [False, True, False]


def test_rays_private_names_stand_in_one_module():
    sources = [*ROOT.glob("dist_specdec/**/*.py"), *ROOT.glob("launch/*"), *ROOT.glob("slurm/*")]
    name = re.compile(r"\bray\.(?:_[a-z]|scripts|experimental)[\w.]*")
    found = {path.name: name.findall(path.read_text()) for path in sources if path.is_file()}
    assert [file for file, names in found.items() if names] == ["private.py"]
    assert set(found["private.py"]) - set(private.NAMES) == {"ray.scripts.scripts.cli"}


@pytest.mark.parametrize("name", private.NAMES)
def test_a_ray_that_lacks_a_private_name_is_refused_with_the_tested_release(name, monkeypatch):
    private.check()
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(dist_specdec.ConfigError, match=f"has no {name}.*tested with Ray 2.61"):
        dist_specdec.start(GEMMA)
