"""`module:Name` references to a user's own code."""

import json
import sys
from collections import OrderedDict

import pytest
from pydantic import BaseModel, ValidationError

from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import Reference, resolve


class Holder(BaseModel):
    code: Reference


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_a_module_in_the_working_directory_is_found(folder):
    (folder / "my_own_code.py").write_text("class Outer:\n    def double(x): return 2 * x\n")
    assert resolve("my_own_code:Outer.double")(4) == 8
    assert resolve(OrderedDict) is OrderedDict


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("no_such.module:Name", "there is no module no_such.module"),
        ("json:Nothing", "has no Nothing"),
        ("math:pi", "is a float"),
        ("json.loads", "write module:Name"),
        ("code/mine.py:Name", "write module:Name"),
        (3, "write module:Name"),
    ],
)
def test_a_wrong_reference_is_explained(folder, reference, message):
    with pytest.raises(InputError, match=message):
        resolve(reference)


def test_an_error_inside_the_module_is_not_disguised(folder):
    (folder / "needs_more.py").write_text("import not_installed_anywhere\n")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        resolve("needs_more:Name")


def test_a_setting_keeps_the_object_stores_its_name_and_imports_nothing():
    assert Holder(code=json.loads).model_dump() == {"code": json.loads}
    assert Holder(code=json.loads).model_dump(mode="json") == {"code": "json:loads"}
    assert Holder(code="never_imported:Name").code == "never_imported:Name"
    with pytest.raises(ValidationError, match="module:Name"):
        Holder(code="no colon")
