import pytest

from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST, read_manifest
from tenure.kernel.errors import InvalidArgument
from tests.extensions.support import current, edit, hello


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('kind = "read"', 'kind = "reads"', r"line 11: commands.greet.kind: .*'read'"),
        ('kind = "read"', 'knid = "read"', "line 11: commands.greet.knid: no such key"),
        ('version = "0.1.0"', "version = 0.1.0", "line 2"),
        ('version = "0.1.0"', "", "version: Field required"),
        ('name = "hello"', 'name = "../up"', "line 1: name"),
        ("requirements = []", 'requirements = ["x @ https://a.test/x.zip"]', "line 7: .*URL"),
        ("requirements = []", 'requirements = ["-e ."]', "line 7"),
        ('run = ["python", "main.py"]', "", "what to `run`"),
        ('kind = "read"', 'aliases = ["greet"]', "used twice"),
        ('kind = "read"', 'reconcile = "greet"', "not a managed read"),
        ('kind = "read"', 'spend.cents = "name"', "line 9: .*number input"),
        ('output = { type = "string" }', 'output = { type = "text" }', "not a JSON Schema"),
    ],
)
def test_a_bad_manifest_is_explained_and_changes_nothing(home, tmp_path, old, new, complaint):
    Installer(home).install(str(folder := hello(tmp_path / "hello")))
    before = current(home)
    edit(folder / MANIFEST, old, new)

    with pytest.raises(InvalidArgument, match=complaint):
        Installer(home).install(str(folder))

    assert current(home) == before


def test_a_manifest_saved_on_windows_means_the_same(tmp_path):
    clean = read_manifest(folder := hello(tmp_path / "hello"))
    text = (folder / MANIFEST).read_text()
    (folder / MANIFEST).write_text(text, encoding="utf-8-sig", newline="\r\n")

    assert read_manifest(folder) == clean


def test_a_command_that_does_not_say_its_kind_is_an_effect(tmp_path):
    edit(hello(tmp_path / "hello") / MANIFEST, 'kind = "read"', "")

    assert read_manifest(tmp_path / "hello").commands["greet"].kind == "effect"
